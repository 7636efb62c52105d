"""The `loop` dialect: kernels as loops over buffers, and a program that calls them."""

from xdsl.ir import Dialect

from nnopt.dialects.loop.accesses import *
from nnopt.dialects.loop.attributes import *
from nnopt.dialects.loop.body import *
from nnopt.dialects.loop.control import *
from nnopt.dialects.loop.iteration import *
from nnopt.dialects.loop.program import *
from nnopt.dialects.loop.transfers import *
from nnopt.dialects.records import RecordAttr
from nnopt.machine import GpuMachine as GpuMachine
from nnopt.machine import Machine as Machine

LOOP = Dialect(
    "loop",
    [
        *(ProgramOp, KernelOp, CallOp, AllocOp, ConstantOp, ViewOp, RequireOp),
        *(CopyOp, PublishOp, IfOp, WhileOp, RepeatOp, BindOp, AssignOp, ResizeOp),
        *(ForOp, ReduceOp, YieldOp, LoadOp, StoreOp, PrefetchOp, FetchOp, PutOp, WaitOp),
        *(LiteralOp, IndexOp, ComputeOp, ChooseOp, CheckOp, IterateOp, AdvanceOp, LetOp),
    ],
    [BufferType, AxesAttr, PositionsAttr, ScheduleAttr, MachineAttr, RecordAttr],
)
