"""Giving the result of a pass the hooks of the module that it was made from."""

from dataclasses import replace

from torch import fx, nn

from fxhooks.compat import dispatcher, nn_internals
from fxhooks.eager.hook import Hook
from fxhooks.errors import describe_path
from fxhooks.hooks import node_hooks
from fxhooks.ir import names, nodes
from fxhooks.ir.sites import Site, site_of
from fxhooks.ir.traced_graph import TracedGraph, module_ended_by
from fxhooks.objects.patterns import find_module
from fxhooks.passes.correspondence import Correspondence
from fxhooks.passes.module_values import WholeModule
from fxhooks.passes.shim_restoration import Restoration
from fxhooks.passes.stripping import runs_foreign_root_hooks
from fxhooks.passes.transformed import is_container
from fxhooks.runtime.module import TracedModule

Located = list[tuple[Site, fx.Node]]


class HookTransfer:
    """Copies a traced module's hooks to the result of a pass, and lists those that it cannot.

    A hook has a *place* in the result if it would see there the values that it saw before: its
    module has its shims back, or is still called on the model's input and gives the model's output.

    Attributes:
        fused: the paths of layers that are still called, but whose output is not the model's.
        lost: the paths of modules that the result neither calls nor has shims for.
        unplaced: in words, each hook that has no place.
    """

    def __init__(self, match: Correspondence, restoration: Restoration) -> None:
        self._match, self._restoration = match, restoration
        self._was_entered = set(nodes.entered_paths(match.reference))
        self._was_whole = nodes.whole_modules(match.reference)
        self._entered = set(nodes.entered_paths(restoration.graph))
        # The modules that the result calls or hands on. A bare container is only assigned to.
        named = {p: find_module(match.root, p) for p in nodes.whole_modules(restoration.graph) if p}
        self._run = {path: module for path, module in named.items() if not is_container(module)}
        self._whole = self._run.keys() & self._was_whole
        calls = match.reference.find_nodes(op="call_module")
        self._was_leaf = {call.target for call in calls}
        # The modules that the model runs outside leaves. It may itself be the result of a pass.
        self._was_dissolved = {"", *self._was_entered, *getattr(match.model, "out_of_reach", ())}
        calls = [n for n in calls if any(m.target == n.target for m in match.made_from.get(n, ()))]
        self._rewired = {  # the layers whose input is not the model's
            call.target
            for call in calls
            if any(n not in match.values and n.op != "get_attr" for n in match.inputs_of(call))
        }
        self.fused = {call.target for call in calls if call not in match.values}
        self.lost = set(filter(None, self._was_entered - self._entered - self._whole))
        self.unplaced: list[str] = []

    def out_of_reach(self) -> tuple[str, ...]:
        """The paths of the result's modules that the model calls, and the result does not."""
        called = (module for module in self._run.values() if module is not None)
        reached = {each for module in called for each in module.modules()}
        return tuple(
            path
            for path, module in self._match.root.named_modules()
            if path and path not in self._entered and module not in reached
            if self._was_called(path, has_copy=False)
        )

    def copy_weight_hooks(self, old: nn.Module, new: nn.Module) -> None:
        """A hook on a weight, such as a mask for its gradient, goes to the weight of that name."""
        weights = dict(new.named_parameters(remove_duplicate=False))
        for path, weight in old.named_parameters():
            twin = weights.get(path)
            for hook in dispatcher.gradient_hooks(weight):
                if twin is not None and twin.requires_grad and twin.shape == weight.shape:
                    twin.register_hook(hook)
                else:
                    self.unplaced.append(f"hook {_name_of(hook)} on the weight {path!r}")
            # Such a hook is given the weight, and is written for that very object.
            for hook in dispatcher.post_accumulate_hooks(weight):
                self.unplaced.append(f"post-accumulate hook {_name_of(hook)} on {path!r}")

    def copy_module_hooks(self, old: TracedModule, new: nn.Module) -> None:
        """Copy each module's hooks, kind by kind, if all of the module's calls have a place."""
        if runs_foreign_root_hooks(old):
            self.unplaced.append("the hooks on the root of the extractor's model")
        paths: dict[nn.Module, list[str]] = {}
        for path, module in old.named_modules(remove_duplicate=False):
            if nn_internals.has_hooks(module):
                paths.setdefault(module, []).append(path)
        wholes = [each for each in new.children() if isinstance(each, WholeModule)]
        for module, aliases in paths.items():
            copies = [m for w in wholes for path in aliases if (m := w.find(path)) is not None]
            called = [path for path in aliases if self._was_called(path, bool(copies))]
            for kind, table in nn_internals.hook_tables(module).items():
                hooks = {key: h for key, h in table.items() if not nn_internals.is_weight_hook(h)}
                places = [find_module(new, path) for path in called if self._has_place(path, kind)]
                if len(places) < len(called) or None in places:
                    where = describe_path(called[0])
                    self.unplaced += [f"{kind} {_name_of(h)} on {where}" for h in hooks.values()]
                    continue
                for place in (*places, *copies):
                    nn_internals.copy_hooks(module, place, kind, hooks)

    def _was_called(self, path: str, has_copy: bool) -> bool:
        """Whether the model runs the module at ``path``, so that its hooks need a place.

        Args:
            has_copy: whether a ``WholeModule`` holds a copy of the module. The calls that a whole
                function makes then do not count, since the copy gets the hooks for those.
        """
        around = self._was_leaf if has_copy else self._was_whole
        is_in_leaf = not around.isdisjoint({"", *nodes.prefixes([path])})
        return is_in_leaf or path in self._was_dissolved

    def _has_place(self, path: str, kind: str) -> bool:
        if path in self._rewired or (path in self.fused and kind != "forward pre-hook"):
            return False
        if path in self._was_entered:
            return path in self._entered
        return not path or not self._whole.isdisjoint(nodes.prefixes([path]))

    def copy_node_hooks(self, hooks: dict[Hook, Located], new: TracedModule) -> None:
        """Register on ``new`` each node hook whose value is still there; list the rest.

        Args:
            hooks: for each hook, its sites in the reference, each with its node.
        """
        moved, graphs = [], (self._match.reference, new.graph)
        for hook, found in hooks.items():
            places = [(site, self._node_for(hook, site, node)) for site, node in found]
            if not found and all(names.holders(each, hook.site.owner) for each in graphs):
                moved.append(hook)  # its value lies in a leaf, which the result still runs
            elif not found or any(node is None for _, node in places):
                self.unplaced.append(f"node hook {_name_of(hook.function)} on {hook.site.name!r}")
            for old, node in places:
                if node is not None:
                    site = site_of(TracedGraph.of(new.graph), node, old.name)
                    moved.append(replace(hook, site=replace(site, inner=old.inner)))
        if moved:
            node_hooks.add_hooks(new, moved)

    def _node_for(self, hook: Hook, site: Site, before: fx.Node) -> fx.Node | None:
        """The result's node for a hook on the reference's node ``before``, if it has one."""
        ends = [user for user in before.users if module_ended_by(user) == before.target]
        if ends and nodes.finishes_call(ends[0]):
            before = ends[0]  # the layer is not called any more, and has shims instead
        node = self._restoration.node_for(before)
        if hook.before and before.op == "call_module":
            calls = [n for n in self._match.made_from.get(before, ()) if n.target == before.target]
            is_intact = calls and before.target not in self._rewired
            return self._restoration.copies[calls[0]] if is_intact else None
        if node is not None and (hook.before or site.inner is not None):
            # These depend on the operation itself, and not only on its value.
            return node if node.target == before.target else None
        return node


def _name_of(hook: object) -> str:
    return str(getattr(hook, "__name__", type(hook).__name__))
