"""Turns a part of a step into a graph. Its inputs are the part's argument, and each weight and cache it touches."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

Part = Callable[[Tensor], Tensor]
Traced = tuple[fx.GraphModule, list[Tensor]]


def trace_aten_ops(part: Part, x: Tensor) -> Traced:
    """For inductor."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda x: (part(x),))(x)
    inputs: dict[str, fx.Node] = {}
    last = next(iter(graph.graph.nodes))
    for node in [node for node in graph.graph.nodes if node.op == "get_attr"]:
        if node.target not in inputs:
            with graph.graph.inserting_after(last):
                last = inputs[node.target] = graph.graph.placeholder(f"constant_{len(inputs)}")
        node.replace_all_uses_with(inputs[node.target])
        graph.graph.erase_node(node)
    graph.recompile()
    constants = [getattr(graph, name) for name in inputs]
    for name in inputs:
        delattr(graph, name)
    return graph, constants


def trace_torch_calls(part: Part, x: Tensor) -> Traced:
    """For Thunder, which knows PyTorch's public functions and not the aten ops beneath them."""
    with _Recorder(x) as recorder:
        result = part(x)
    recorder.graph.output((recorder.node_of(result),))
    return fx.GraphModule({}, recorder.graph), list(map(_unaliased, recorder.constants))


def _unaliased(tensor: Tensor) -> Tensor:
    """The same memory in a storage of its own. Thunder takes all the views of one storage for one tensor."""
    own = tensor.untyped_storage()[int(tensor.storage_offset()) * tensor.element_size() :]
    return tensor.new_empty(0).set_(own, 0, tensor.shape, tensor.stride())


class _Recorder(TorchFunctionMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.graph, self.constants = fx.Graph(), list[Tensor]()
        self._last_input = self.graph.placeholder("x")
        self._nodes = {id(x): (x, self._last_input)}  # Holding each tensor keeps its id its own.

    def node_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            with self.graph.inserting_after(self._last_input):
                self._last_input = self.graph.placeholder(f"constant_{len(self.constants)}")
            self._nodes[id(value)] = value, self._last_input
            self.constants.append(value)
        return self._nodes[id(value)][1]

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__
        parts = result if isinstance(result, tuple) else (result,)
        if name != "__setitem__" and not any(isinstance(part, Tensor) for part in parts):
            return result  # a size or the like, which is fixed
        inputs, named = fx.node.map_aggregate((args, kwargs or {}), self.node_of)
        if name == "__get__":
            node = self.graph.call_function(getattr, (inputs[0], func.__self__.__name__))
        elif getattr(Tensor, name, None) is not func:
            node = self.graph.call_function(func, inputs, named)
        elif name.startswith("__") and hasattr(operator, name):
            node = self.graph.call_function(getattr(operator, name), inputs)
        else:
            node = self.graph.call_method(name, inputs, named)
        for index, part in enumerate(parts):
            own = node if part is result else self.graph.call_function(operator.getitem, (node, index))
            self._nodes[id(part)] = part, own
        return result
