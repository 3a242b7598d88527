from allreduce.diagnostics.doctor.findings import Findings as Report

__all__ = ["Report"]
