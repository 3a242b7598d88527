"""Has pytest rewrite `assert`s on a rank as it does in the caller, so that they show their values.

pytest offers no public way to do that outside a session. All that is private to it is in this file.
"""

import contextlib
import functools
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

# What the import hook and the explanations read of pytest's configuration, in any version.
_INI_NAMES = (
    "python_files",
    "enable_assertion_pass_hook",
    "assertion_text_diff_style",
    "truncation_limit_lines",
    "truncation_limit_chars",
)


class Settings(NamedTuple):
    """How the caller's pytest treats `assert`s."""

    ini: dict[str, Any]
    verbosity: int
    modules: set[str]  # To rewrite, besides conftests and those that match `python_files`.


class _Config:
    """Stands in for pytest's `Config` on a rank. A real one would load plugins and conftests."""

    def __init__(self, settings: Settings) -> None:
        import pytest
        from _pytest.assertion import AssertionState
        from _pytest.assertion.rewrite import assertstate_key

        self.settings = settings
        self.pluginmanager = pytest.PytestPluginManager()
        self.trace = self.pluginmanager.trace
        self.stash = pytest.Stash()
        self.stash[assertstate_key] = AssertionState(self, "rewrite")  # type: ignore[arg-type]

    def getini(self, name: str) -> Any:
        if name not in self.settings.ini:
            raise ValueError(f"pytest's setting {name!r} does not reach the ranks")
        return self.settings.ini[name]

    def get_verbosity(self, kind: str | None = None) -> int:
        return self.settings.verbosity

    def getoption(self, name: str) -> int:
        return {"verbose": self.settings.verbosity}[name]

    def get_terminal_writer(self) -> SimpleNamespace:
        return SimpleNamespace(_highlight=lambda source, lexer="python": source)

    def issue_config_time_warning(self, warning: Warning, stacklevel: int) -> None:
        """Say nothing of a module that was registered too late: the caller's pytest does."""


def import_hook() -> Any:
    """Return the hook that rewrites this process's modules as they are imported, or None."""
    if rewrite := sys.modules.get("_pytest.assertion.rewrite"):
        hooks = (each for each in sys.meta_path if type(each) is rewrite.AssertionRewritingHook)
        return next(hooks, None)
    return None


def current_settings() -> Settings | None:
    """Return the caller's settings, or None if it rewrites nothing."""
    if (hook := import_hook()) is None:
        return None
    ini = {}
    for name in _INI_NAMES:
        with contextlib.suppress(ValueError):  # This version of pytest has no such setting.
            ini[name] = hook.config.getini(name)
    modules = _without_ours(frozenset(hook._must_rewrite).union(hook._rewritten_names))
    if hasattr(hook.config, "get_verbosity"):  # Since pytest 8.
        return Settings(ini, hook.config.get_verbosity("assertions"), modules)
    return Settings(ini, hook.config.getoption("verbose", 0), modules)


def adopt(settings: Settings | None) -> None:
    """Treat `assert`s as the caller does from now on, on a rank."""
    if settings is None:
        return
    hook = import_hook() or _install(settings)
    hook.config.settings = settings
    if not settings.modules <= hook._must_rewrite:
        hook.mark_rewrite(*settings.modules)


@functools.lru_cache(1)
def _without_ours(modules: frozenset[str]) -> set[str]:
    """Leave out this package, all of which pytest registers because it comes with a plugin."""
    return {name for name in modules if name.partition(".")[0] != "allreduce"}


def _install(settings: Settings) -> Any:
    from _pytest.assertion import rewrite, util

    config: Any = _Config(settings)
    hook = rewrite.AssertionRewritingHook(config)
    sys.meta_path.insert(0, hook)
    util._config, util._reprcompare = config, functools.partial(_explain, config)
    return hook


def _explain(config: Any, op: str, left: object, right: object) -> str | None:
    """Return how two values differ, escaped as a rewritten `assert` expects it."""
    from _pytest.assertion import pytest_assertrepr_compare

    lines = pytest_assertrepr_compare(config, op, left, right) or []
    return "\n~".join(line.replace("\n", "\\n") for line in lines).replace("%", "%%") or None
