"""Builds an Einsum, which LiteRT lacks, from a matrix product."""

import math

from jgraph import ops
from jgraph.formats.tflite.writing.expansion import Expansion


def as_matmul(e: Expansion, op: ops.Einsum, *inputs: str) -> str | None:
    """One operand is a sum and a transpose. Two are a MatMul between transposes and reshapes."""
    terms = [op.labels(index, e.descriptor(name).ndim) for index, name in enumerate(inputs)]
    leading = max((term.count(".") for term in terms), default=0)
    # An ellipsis becomes digits, which line up from the right as broadcasting does.
    ellipsis = "0123456789"[:leading]
    terms = [
        term.replace("." * term.count("."), ellipsis[-term.count(".") :]) if "." in term else term for term in terms
    ]
    output = op.terms[-1].replace(".", ellipsis)
    output = output if "->" in op.equation else ellipsis + "".join(sorted(output.lstrip(ellipsis)))
    if len(inputs) > 2 or any(len(set(term)) < len(term) for term in terms):
        return None
    operands = []
    for index, (name, term) in enumerate(zip(inputs, terms)):
        elsewhere = output + "".join(terms[:index] + terms[index + 1 :])
        summed = tuple(axis for axis, label in enumerate(term) if label not in elsewhere)
        kept = "".join(label for label in term if label in elsewhere)
        operands.append((e(ops.ReduceSum(summed, False), name) if summed else name, kept))
    if len(operands) == 2 and e.value(inputs[0]) is not None:
        operands.reverse()  # FULLY_CONNECTED has its weight on the right.
    product = _contract(e, *operands[0], *operands[1], output) if len(operands) == 2 else operands[0]
    if product is None:
        return None
    return e.finish(ops.Transpose(tuple(map(product[1].index, output))), product[0])


def _contract(e: Expansion, a: str, a_labels: str, b: str, b_labels: str, output: str) -> tuple[str, str] | None:
    """The product of two operands and its labels; None if it would have to merge axes whose size may vary."""
    batch = [label for label in a_labels if label in b_labels and label in output]
    summed = [label for label in a_labels if label in b_labels and label not in output]
    rows = [label for label in a_labels if label not in b_labels]
    columns = [label for label in b_labels if label not in a_labels]
    dims = dict(zip(a_labels + b_labels, e.descriptor(a).dims + e.descriptor(b).dims))
    merged = [group for group in ([rows] if batch else []) + [summed, columns] if len(group) != 1]
    if any(isinstance(dims[label], str) for group in merged for label in group):
        return None

    def arrange(x: str, labels: str, groups: list[list[str]]) -> str:
        """An operand with one axis for each group of labels."""
        x = e.transpose(x, [labels.index(label) for group in groups for label in group])
        for axis, group in enumerate(groups):
            if len(group) != 1:
                rest = e.descriptor(x).dims[axis + len(group) :]
                size = math.prod(e.shape(x)[axis : axis + len(group)])
                x = e.reshape(x, [0] * axis + [size] + [-1 if isinstance(dim, str) else dim for dim in rest])
        return x

    # Without batch axes the second operand is a matrix, and the first one's rows may stay as they are.
    batches = [[label] for label in batch]
    row_groups = [rows] if batch or not rows else [[label] for label in rows]
    a, b = arrange(a, a_labels, [*batches, *row_groups, summed]), arrange(b, b_labels, [*batches, summed, columns])
    y = e(ops.MatMul(), a, b)
    if len(columns) != 1 or len(row_groups[0]) != 1:
        kept = len(batch) + (len(rows) if len(row_groups[0]) == 1 else 0)
        sizes = [dims[label] for label in (batch + rows + columns)[kept:]]
        y = e.reshape(y, [0] * kept + [-1 if isinstance(size, str) else size for size in sizes])
    return y, "".join(batch + rows + columns)
