"""The table of ops: each op, in each of its types, on awkward shapes and views.

A case has an `id`, the name of its `op`, and `arguments()`. Nothing is allocated before that call.
"""

from support import op_cases_elements, op_cases_products, op_cases_rows

CASES = [
    case
    for module in (op_cases_elements, op_cases_rows, op_cases_products)
    for family in module.FAMILIES
    for case in family()
]
OP_NAMES = list(dict.fromkeys(case.op for case in CASES))


def cases_of(op):
    return [case for case in CASES if case.op == op]
