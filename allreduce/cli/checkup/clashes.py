from allreduce.diagnostics.doctor.installation import check_clashes

__all__ = ["check_clashes"]
