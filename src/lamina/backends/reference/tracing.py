"""Traces a stage of a step into an FX graph, whose inputs are its argument and each weight and cache that it uses."""

import operator
from typing import Any

from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from lamina.backends.graph import Stage

Traced = tuple[fx.GraphModule, list[Tensor]]  # the graph, and the tensors for its inputs after the first


def trace_aten_ops(stage: Stage, x: Tensor) -> Traced:
    """For inductor."""
    from torch.fx.experimental.proxy_tensor import make_fx

    module = make_fx(lambda x: (stage(x),))(x)
    graph = module.graph
    # make_fx bakes in the tensors that it meets. As inputs, they let one program serve all the layers alike.
    inputs: dict[str, fx.Node] = {}
    last_input = next(iter(graph.nodes))
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        if node.target not in inputs:
            with graph.inserting_after(last_input):
                last_input = graph.placeholder(f"constant_{len(inputs)}")
            inputs[node.target] = last_input
        node.replace_all_uses_with(inputs[node.target])
        graph.erase_node(node)
    module.recompile()
    constants = [getattr(module, name) for name in inputs]
    for name in inputs:
        delattr(module, name)
    return module, constants


def trace_torch_calls(stage: Stage, x: Tensor) -> Traced:
    """For Thunder, which knows PyTorch's public functions and not the aten ops beneath them."""
    with _CallRecorder(x) as recorder:
        result = stage(x)
    recorder.graph.output((recorder.node_of(result),))
    return fx.GraphModule({}, recorder.graph), [_unaliased(tensor) for tensor in recorder.constants]


def _unaliased(tensor: Tensor) -> Tensor:
    """The same memory in a storage of its own. Thunder takes all the views of one storage for one tensor."""
    storage = tensor.untyped_storage()[int(tensor.storage_offset()) * tensor.element_size() :]
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


class _CallRecorder(TorchFunctionMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.constants: list[Tensor] = []
        self._last_input = self.graph.placeholder("x")
        self._nodes = {id(x): (x, self._last_input)}  # Each tensor is held, so that no other can get its id.

    def node_of(self, value: Any) -> Any:
        """A tensor that no recorded call has made becomes an input."""
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            with self.graph.inserting_after(self._last_input):
                self._last_input = self.graph.placeholder(f"constant_{len(self.constants)}")
            self._nodes[id(value)] = value, self._last_input
            self.constants.append(value)
        return self._nodes[id(value)][1]

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        if func.__name__ != "__setitem__" and not any(isinstance(output, Tensor) for output in outputs):
            return result  # a size or the like, which is fixed
        node = self._add_call(func, *fx.node.map_aggregate((args, kwargs), self.node_of))
        for index, output in enumerate(outputs):
            own = node if output is result else self.graph.call_function(operator.getitem, (node, index))
            self._nodes[id(output)] = output, own
        return result

    def _add_call(self, func: Any, args: Any, kwargs: Any) -> fx.Node:
        name = func.__name__
        if name == "__get__":  # a property, such as `.T`
            return self.graph.call_function(getattr, (args[0], func.__self__.__name__))
        if getattr(Tensor, name, None) is not func:
            return self.graph.call_function(func, args, kwargs)
        if name.startswith("__") and hasattr(operator, name):
            return self.graph.call_function(getattr(operator, name), args)
        return self.graph.call_method(name, args, kwargs)
