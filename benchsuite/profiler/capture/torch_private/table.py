"""The table of every private name of torch that benchsuite uses, and of every attribute that it patches.

`doctor` checks the whole table, and a test fails if the source uses a private name that is not in it. Code asks a row
before it uses the row's names, so a name that torch has removed costs only what that row says.

A name has one of two forms:
- `torch.a.b` is looked up. `torch.a.{b,c}` stands for two names.
- `folder/file.py:word` must appear in that file of torch. This is for what cannot be looked up on a class, such as an
  attribute of instances. The file name may be a glob.

A name that ends with `@2.14` is needed only from that version of torch on, and one with `@cuda` only in a build for
CUDA. This file does not import torch until it checks a name.
"""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

from benchsuite.errors import BenchsuiteError


class MissingInTorch(BenchsuiteError, AttributeError):
    """The work cannot be done, because torch lacks a name of the table."""


def find(name: str) -> Any:
    """Look up a dotted name, and import the modules on the way."""
    found, parts = import_module("torch"), name.split(".")
    for end, part in enumerate(parts[1:], start=2):
        found = getattr(found, part) if hasattr(found, part) else import_module(".".join(parts[:end]))
    return found


def _applies(condition: str) -> bool:
    if condition == "cuda":
        return bool(find("torch.backends.cuda").is_built())
    return not condition or find("torch.__version__") >= condition


def _is_missing(name: str) -> bool:
    name, _, condition = name.partition("@")
    if not _applies(condition):
        return False
    if ":" in name:
        files, _, word = name.partition(":")
        text = re.escape(word.encode())
        pattern = re.compile(rb"%s(?<!\w%s)(?!\w)" % (text, text))  # A pattern that starts with text is much faster.
        return not any(pattern.search(file.read_bytes()) for file in Path(find("torch.__file__")).parent.glob(files))
    try:
        find(name)
    except Exception:  # A module that fails to import is as useless as one that is gone.
        return True
    return False


def _expanded(names: str) -> list[str]:
    expanded = []
    for name in names.split():
        start, _, rest = name.partition("{")
        choices, _, end = rest.partition("}")
        expanded += [start + choice + end for choice in choices.split(",")]
    return expanded


class Row:
    """Names that are needed together. `lost` completes the sentence "Without it, ..."."""

    def __init__(self, lost: str, *, uses: str = "", patches: str = "") -> None:
        self.lost, self.patches = lost, _expanded(patches)
        self.names = _expanded(uses) + self.patches
        self.was_wanted = False
        self._is_complete = False

    def missing(self) -> list[str]:
        if self._is_complete:
            return []
        missing = [name.partition("@")[0] for name in self.names if _is_missing(name)]
        self._is_complete = not missing
        return missing

    @property
    def is_available(self) -> bool:
        return not self.missing()

    def check(self) -> bool:
        """Return whether the row is available. If not, the caller goes on without it, and `losses` says so."""
        self.was_wanted = True
        return self.is_available

    def require(self) -> None:
        """Raise MissingInTorch unless the row is available.

        Call this before or after a step. An error inside a script's step would end the script.
        """
        if not self.is_available:
            raise MissingInTorch(self.describe_loss())

    def describe_loss(self) -> str:
        return f"torch {find('torch.__version__')} has no {', '.join(self.missing())}. Without it, {self.lost}."


# Modules
MODULE_TREE = Row(
    "there is no profile, and a script cannot be measured",
    uses="nn/modules/module.py:{_modules,_parameters}",
)
MODULE_CALLS = Row(
    "layers have only their names and parameters, and a script cannot be measured",
    uses="torch.nn.Module._call_impl",
    patches="torch.nn.Module._compiled_call_impl",
)
DATA_PARALLEL = Row(
    "a model with DataParallel has no profile",
    uses="nn/modules/module.py:{_is_replica,_forward_hooks}",
)
TORCHSCRIPT = Row(
    "a model with TorchScript or with packed weights has no profile",
    uses="""
    jit/_script.py:_c
    torch._C.ScriptModule.{_has_method,_type,getattr,hasattr}
    torch._C.ConcreteModuleType.{from_jit_type,get_attributes}
    """,
)
GRAPH_MODULES = Row(
    "a model with a module from torch.export or torch.fx has no profile",
    uses="torch._ops.OperatorBase export/_unlift.py:_guards_fn",
)

# The parts of a step
BACKWARD = Row(
    "backward and the loss are unattributed, and a step with backward has no FLOPs, Python lines or data flow",
    uses="""
    torch._C._autograd._get_sequence_nr
    torch._C._functions.AccumulateGrad._sequence_nr
    torch._C.{_current_autograd_node,_is_fwd_grad_enabled}
    torch.utils.checkpoint.CheckpointFunction._backward_cls
    torch.autograd.Variable._execution_engine.queue_callback
    """,
    patches="torch.autograd._engine_run_backward",
)
CHECKPOINTS = Row(
    "a step with a checkpoint has no FLOPs, Python lines or data flow, and its backward and loss are unattributed",
    patches="torch.utils.checkpoint._CheckpointFrame.__init__",
)
# These are patched only if one of the two rows above is missing.
PUBLIC_BACKWARD = Row(
    "a backward pass that cannot be followed is not noticed either",
    patches="torch.autograd.{backward,grad} torch.autograd.graph.saved_tensors_hooks.__enter__",
)
RANGES = Row(
    "the profile has no regions, and the optimizer is unattributed",
    patches="torch.autograd.profiler.record_function.{__enter__,__exit__}",
)
OPTIMIZER = Row(
    "the optimizer is unattributed",
    uses="optim/optimizer.py:{Optimizer.step,Optimizer.zero_grad}#",
    patches="""
    torch.enable_grad.{__enter__,__exit__}
    torch.nn.utils.clip_grad.{_get_total_norm,_clip_grads_with_norm_}
    torch.nn.utils.{get_total_norm,clip_grads_with_norm_,clip_grad_value_}
    torch.nn.Module.zero_grad
    torch.optim.lr_scheduler.LRScheduler.step
    torch.amp.GradScaler.{unscale_,step,update}
    """,
)
LOADERS = Row(
    "data loading is unattributed, and a script is measured as if it had no DataLoader",
    uses="utils/data/dataloader.py:{_dataset,_num_workers,_index_sampler,_auto_collation,_prefetch_factor}",
    patches="torch.utils.data.DataLoader.__iter__ torch.utils.data.dataloader._BaseDataLoaderIter.__next__",
)
SCRIPTS = Row(
    "a script cannot be measured", uses="torch.Tensor._version", patches="torch.compile torch.optim.Optimizer.__init__"
)
TRANSFORMS = Row(
    "a script that trains with torch.func may have no profile",
    uses="torch._C._are_functorch_transforms_active",
    patches="torch._functorch.vmap._vmap_decrement_nesting torch._functorch.eager_transforms._grad_decrement_nesting",
)
JOIN = Row(
    "a script whose ranks have uneven inputs runs until its time limit",
    patches="torch.distributed.algorithms.join.Join._get_num_nonjoined_procs",
)
CUDA_GRAPHS = Row(
    "the replays of CUDA graphs are not seen",
    patches="torch.cuda.CUDAGraph.{capture_begin,capture_end,replay} torch.cuda.make_graphed_callables",
)

# Operators
DISPATCH = Row(
    "there are no FLOPs, shapes, bottlenecks, Python lines or data flow",
    uses="""
    torch.utils._python_dispatch.{TorchDispatchMode,_push_mode,_pop_mode,_get_current_dispatch_mode_stack}
    torch._ops.{HigherOrderOperator,OpOverload}
    _ops.py:{_schema,_op_dk,py_kernels}
    torch.library._scoped_library
    torch._C.{DispatchKey,DispatchKeySet,_SetExcludeDispatchKeyGuard,_TorchDispatchModeKey.FAKE}
    torch._C.{_get_dispatch_mode,_len_torch_dispatch_stack}
    torch._C.{_dispatch_keys,_dispatch_keyset_full_after}
    torch._C.{_dispatch_has_kernel,_dispatch_has_kernel_for_dispatch_key}
    torch._C.{_dispatch_tls_local_exclude_set,_dispatch_tls_set_dispatch_key_included}
    """,
    patches="torch.inference_mode.__exit__",
)
TENSORS = Row(
    "layers have only times",
    uses="""
    torch.Tensor.{_base,_values,_indices}
    torch._subclasses.FakeTensor
    torch._C.{_has_storage,_functorch.is_functorch_wrapped_tensor}
    torch.utils._python_dispatch.is_traceable_wrapper_subclass
    """,
)
NEEDED_GRADIENTS = Row(
    "the backward of fused attention, recurrent layers and deformable convolutions is named as not counted",
    uses="torch._C._will_engine_execute_node autograd/function.py:_forward_cls",
)
CONTROL_FLOW = Row(
    "a step with torch.cond or another higher-order operator has no FLOPs, Python lines or data flow",
    uses="""
    torch._higher_order_ops.base_hop.FunctionWithNoFreeVars
    _functorch/_aot_autograd/graph_capture_wrappers.py:partitioner_tag
    """,
    patches="torch._higher_order_ops.utils._set_compilation_env",
)
AOTI_CALLS = Row(
    "a call of an AOTInductor package is not named among the operators that are not counted",
    patches="torch.export.pt2_archive._package.AOTICompiledModel.__call__",
)

# Traces
TRACING = Row(
    "layers have no memory values, operators or Python lines, and on a GPU no times",
    uses="""
    torch._C._profiler._RecordFunctionFast
    torch._C._autograd._profiler_enabled
    torch._C._autograd._KinetoEvent.{name,start_ns,end_ns,nbytes,is_user_annotation}
    torch._C._autograd._KinetoEvent.{device_type,device_index,device_resource_id,correlation_id,linked_correlation_id}
    torch._C.{DisableTorchFunctionSubclass,_DisableTorchDispatch}
    torch.ops.profiler._record_function_exit._RecordFunction
    """,
)
ADDRESSES = Row(
    "the profile does not say what is alive at the peak",
    uses="""
    torch._C._autograd._ProfilerResult.experimental_event_tree
    torch._C._profiler._ProfilerEvent.{tag,children,extra_fields,start_time_ns}
    torch._C._profiler._ExtraFields_Allocation.{ptr,alloc_size}
    torch._C._profiler._EventType
    """,
)
LIGHT_TRACES = Row(
    "a trace on a CPU also records autograd's nodes, which slows the traced steps",
    uses="""
    torch.autograd.profiler.{profile._start_trace,_run_on_profiler_start}
    torch._C._autograd.{_enable_profiler,_record_function_with_args_enter,_record_function_with_args_exit}
    torch._C._profiler.RecordScope.{FUNCTION,USER_SCOPE}
    """,
)
CUSTOM_OPERATORS = Row(
    "a trace may leave out custom operators",
    uses="""
    torch._library.custom_ops.OPDEFS _library/custom_ops.py:_opoverload
    _ops.py:{_pyobj_dispatcher,_enable_pyobj_dispatch}@2.14
    """,
)
KERNEL_TRACES = Row("layers have no kernel times", uses="torch.cuda._sleep")
QUIET_ALLOCATOR = Row(
    "the allocator prints warnings during the memory pass", uses="include/c10/util/Logging.h:caffe2_log_level"
)
EVENT_LISTS = Row("torchprof cannot be used", uses="torch.autograd.profiler_util.EventList._build_tree")
GPUS_IN_USE = Row(
    "a step waits for another GPU only if torch holds memory there",
    uses="torch._C._cuda_hasPrimaryContext@cuda",
)

# Compiled code
COMPILED_CODE = Row(
    "a process that uses torch.compile has no values by layer, and a script that uses it cannot be measured",
    uses="""
    torch._C._dynamo.eval_frame.{_FrameAction,_FrameExecStrategy,set_code_exec_strategy,set_eval_frame}
    _dynamo/eval_frame.py:{_orig_mod,_torchdynamo_orig_callable,compile_wrapper}
    """,
)
COMPILER_COUNTS = Row(
    "the compile time and the numbers of graphs and graph breaks are not measured",
    uses="torch._dynamo.utils.{counters,calculate_time_spent}",
)
GRAPH_BREAKS = Row("the profile lists no graph breaks", uses="torch._dynamo.utils.graph_break_reasons")
GENERATED_CODE = Row(
    "compiled code is one row, and the operators leave out inductor's kernels on a CPU",
    uses="torch._inductor.codecache.PyCodeCache.modules _inductor/codegen/cpp_wrapper_cpu.py:inductor_entry",
)
COMPILE_CALLBACKS = Row(
    "compiled code is one row",
    uses="torch._dynamo.callback_handler.{start_callbacks,register_start_callback,register_end_callback}",
)
KERNEL_LABELS = Row(
    "compiled code is one row, and AOTInductor has no rows for layers",
    uses="""
    torch._inductor.virtualized.V.graph
    torch._inductor.scheduler.SchedulerNode
    torch._inductor.ir.{MultiOutput,Operation.get_origins}
    _inductor/ir.py:{origin_node,fx_node}
    _inductor/graph.py:{is_backward,cpp_wrapper,fx_wrapper,wrapper_code}
    _functorch/_aot_autograd/utils.py:fwd_nn_module_stack
    _dynamo/*.py:__compiled_fn
    """,
    patches="""
    torch._inductor.codecache.FxGraphHashDetails.__init__
    torch._inductor.scheduler.Scheduler.{codegen,codegen_extern_call}
    torch._inductor.scheduler.BaseSchedulerNode.mark_run
    torch._inductor.codegen.wrapper.PythonWrapperCodegen.generate_kernel_call
    """,
)

# Ranks
COLLECTIVES = Row(
    "a process with a process group has no values by layer, and no time for communication",
    # Each method of this class that starts a collective is patched too.
    uses="torch.distributed.ProcessGroup",
    patches="""
    torch.distributed.{_broadcast_coalesced,Work.wait}
    torch.distributed._functional_collectives.AsyncCollectiveTensor.trigger_wait
    """,
)
COLLECTIVE_COUNTS = Row(
    "a model with a step of its own cannot run on ranks, and a hang does not name the rank that is behind",
    uses="""
    torch.distributed.distributed_c10d._world.pg_map
    torch.distributed.ProcessGroup.{_device_types,_get_backend}
    torch._C._distributed_c10d.Backend._get_sequence_number_for_group
    """,
)

# Predicting memory
FAKE_TENSORS = Row(
    "memory cannot be predicted",
    uses="""
    torch._C.{_construct_storage_from_data_pointer,_disabled_torch_function_impl,TensorBase.device}
    torch._C.{_PreserveDispatchKeyGuard,_set_meta_in_tls_dispatch_include}
    torch.Tensor.{_make_wrapper_subclass,_use_count}
    torch._C._storage_Use_Count
    torch.UntypedStorage._cdata
    torch._prims_common.suggest_memory_format
    torch.jit._state.disable
    torch.utils.data.DataLoader._get_iterator
    """,
)
FAKE_GPU = Row(
    "the memory of a GPU cannot be predicted",
    uses="""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend
    torch._C.{_ensureCUDADeviceGuardSet,_set_only_lift_cpu_tensors,_ExcludeDispatchKeyGuard,Generator}
    torch.cuda.{_lazy_init,_lazy_call,_exchange_device,_maybe_exchange_device}
    torch.utils._device._device_constructors
    torch.Tensor._is_view
    torch.ops.aten.{_softmax,_log_softmax,_fused_rms_norm,_has_compatible_shallow_copy_type}
    torch.ops.aten._scaled_dot_product_{flash_attention,efficient_attention,attention_math}
    include/ATen/autocast_mode.h:AT_FORALL_{LOWER_PRECISION_FP,FP32,FP32_SET_OPT_DTYPE,PROMOTE}
    """,
)
FAKE_RANKS = Row(
    "the memory of ranks cannot be predicted",
    uses="torch._C._distributed_c10d.FakeWork torch.testing._internal.distributed.fake_pg.FakeStore",
)
FAKE_RESIZING = Row("the memory of FSDP cannot be predicted", uses="torch.UntypedStorage._swap_data_ptr_@2.13")

# The zoo does not ask these rows. It uses their names only for the work that each row names.
ACCURACY = Row(
    "the accuracy cannot be checked",
    uses="""
    torch._inductor.config.{patch,fallback_random}
    torch.utils._python_dispatch.TorchDispatchMode
    _ops.py:_schema
    """,
)
RECORDING = Row(
    "`tune` cannot check a candidate",
    uses="torch._inductor.config.fallback_random",
    patches="torch.utils.data._utils.fetch._MapDatasetFetcher.fetch",
)
CHECKPOINT_FILES = Row(
    "--weights may refuse a checkpoint, or read it wrongly",
    uses="torch.nn.Module._version nn/modules/module.py:{_metadata,_buffers,_non_persistent_buffers_set}",
)
FREEZING = Row("--freeze cannot be used", uses="torch._inductor.config.freezing")
AOTI_PACKAGES = Row(
    "--backend aoti cannot run", uses="torch._inductor.{codecache,aoti_compile_and_package,aoti_load_package}"
)

TABLE = [value for value in list(globals().values()) if isinstance(value, Row)]


def losses() -> list[str]:
    """Describe what this process has gone without so far."""
    return [row.describe_loss() for row in TABLE if row.was_wanted and not row.is_available]
