"""Gives the suite the signals of a terminal's command, however it was started."""

import signal


def restore_defaults():
    """What is ignored or blocked here, as after `&` or `nohup`, would be so in every child."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {
        signal.SIGPIPE,
        signal.SIGXFSZ,
    }:  # Python ignores these.
        if signal.getsignal(number) == signal.SIG_IGN:
            is_ctrl_c = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_ctrl_c else signal.SIG_DFL)
