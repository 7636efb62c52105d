"""A plugin whose op and passes report diagnostics."""

from xdsl.utils.exceptions import VerifyException

from nnopt.extend import (
    GraphPass,
    Real,
    RewritePass,
    define_op,
    emit_error,
    emit_remark,
    emit_warning,
    nn,
    prop_def,
    rewrite,
)


@define_op()
class ScaleOp(nn.UnaryOp):
    name = "example.scale"
    factor = prop_def(Real)

    def scalar(self, x):
        return x * self.factor.data

    def verify_(self):
        if self.factor.data == 0:
            raise VerifyException("the factor cannot be zero")


class Review(GraphPass):
    name = "review"

    def transform(self, graph):
        for op in graph.block.ops:
            if isinstance(op, nn.ExpOp):
                emit_warning(op, "may overflow", notes={op.operands[0].owner: "makes its operand"})
            elif isinstance(op, nn.ReluOp):
                emit_remark(op, f"has {op.type.size} elements")
            elif isinstance(op, nn.TransposeOp):
                emit_remark(op, f"has the order {op.order.data}")
            elif isinstance(op, nn.LogOp):
                emit_error(op, "is not allowed")


@rewrite
def refuse_tanh(op: nn.TanhOp):
    raise ValueError("no tanh here")


class Refuse(RewritePass):
    name = "refuse"
    rewrites = (refuse_tanh,)
