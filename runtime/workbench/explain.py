"""What the compiler does to a model, stage by stage."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mnnjax.frontend.errors import Error, InputError, check_name
from mnnjax.frontend.graph import Graph, Node, ShapeInferenceResult
from mnnjax.frontend.passes import RULES, Event, merge
from mnnjax.lowering.generic.patterns import has_dynamic_size
from mnnjax.lowering.interpreter.core import scope_name
from mnnjax.lowering.kernels.codegen.compiler import compile_to_assembly
from mnnjax.lowering.kernels.launch import Launch
from mnnjax.lowering.tracing import Traced
from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.compiler.errors import ExactProgramNeeded
from mnnjax.runtime.compiler.isolation import isolate_jax_context
from mnnjax.runtime.compiler.micro_batching import plan_batch
from mnnjax.runtime.compiler.pipeline import infer_merge_and_trace, memoize_inference, merge_graph
from mnnjax.runtime.workbench import Shapes, formats, listing, nodes
from mnnjax.runtime.workbench.columns import INDEX, OP, TYPE
from mnnjax.runtime.workbench.content import Column, Figure, Table
from mnnjax.runtime.workbench.hlo import find_scope
from mnnjax.runtime.workbench.listing import Listing
from mnnjax.runtime.workbench.partial_inference import infer_partially
from mnnjax.runtime.workbench.report import Report

if TYPE_CHECKING:
    from mnnjax.runtime.workbench.drawing import Drawing

_RULE = Column("rule", "Rule")
_RULE_COLUMNS = [
    _RULE,
    Column("fired", "Fired", formats.integer),
    Column("declined", "Declined", formats.integer),
    Column("skipped", "Skipped", lambda skipped: "yes" if skipped else ""),
    Column("summary", "What it does", detail=True),
]
_KERNEL_COLUMNS = [
    *(INDEX, OP, TYPE, Column("form", "Kernel"), Column("schedule", "Schedule")),
    *(Column("epilogue", "Epilogue"), Column("weight", "Weights"), Column("result", "Result")),
]
_EVENT_COLUMNS = [INDEX, OP, TYPE, _RULE]


class Explanation(Report):
    """`merged` is the graph that is lowered. `jaxpr`, `stablehlo` and `hlo` are the programs that follow."""

    def __init__(self, model: BaseModel, shapes: Shapes | None = None) -> None:
        self._model, self._inference = model, infer_partially(model, shapes)
        self._shapes = model.input_shapes({**self._inference.shapes, **(shapes or {})})
        self._skipped = model.options.skipped_rules()
        events: list[Event] = []
        self.merged = merge_graph(model.runnable, self._inference.inferred, model.options, events.append)
        self._names = {scope_name(node): node.name for node in self.merged.nodes}
        fired, declined = _summarize_events(events)
        notes, forms = list(self._inference.notes), []
        program = "exact"
        try:
            chosen = {name: {"form": form} for name, form in self._traced.algorithms.items()}
            chosen |= {name: _describe_launches(launches) for name, launches in self._launches.items()}
            forms = [
                _describe_node(node, self._inference.inferred) | chosen[node.name]
                for node in self.merged.nodes
                if node.name in chosen and nodes.get_family(node.op) != "layout"
            ]
            call = model._dispatcher.create_generic_call(*model._create_program_key(self._shapes))
            program = "generic"
            notes.append(
                f"One generic program serves {call.run.program.pattern}. "
                "The kernels and listings here are those of the exact program that `compile` gives."
            )
        except ExactProgramNeeded as reason:
            if has_dynamic_size(model.inputs, self._shapes):
                notes.append(f"Each new size compiles an exact program: {reason}.")
        except Error as error:
            notes.append(f"The model can't be lowered: {error}")
        counts = [Counter(row["rule"] for row in rows) for rows in (fired, declined)]
        rules = [
            {"rule": name, "fired": counts[0][name], "declined": counts[1][name]}
            | {"skipped": name in self._skipped, "summary": rule.summary}
            for name, rule in RULES.items()
        ]
        super().__init__(
            "Compiler",
            [
                Figure("ops_before", "Ops in the file", len(model.graph.nodes), formats.integer),
                Figure("ops_after", "After merging", len(self.merged.nodes), formats.integer),
                Figure("fired_count", "Merges", len(fired), formats.integer),
                Figure("declined_count", "Near misses", len(declined), formats.integer),
                Figure("program", "Program", program),
            ],
            [
                Table("rules", "Rules", _RULE_COLUMNS, rules),
                Table("fired", "Merges", _EVENT_COLUMNS, fired),
                Table("declined", "Near misses", [*_EVENT_COLUMNS, Column("reason", "Why not")], declined),
                Table("forms", "Kernels", _KERNEL_COLUMNS, forms),
            ],
            notes,
        )

    def before(self, rule: str) -> Graph:
        """Return the graph merged by the rules that are listed before `rule`."""
        return self._merge_with_first_rules(self._get_rule_index(rule))

    def after(self, rule: str) -> Graph:
        """Return the graph merged by `rule` and the rules that are listed before it."""
        return self._merge_with_first_rules(self._get_rule_index(rule) + 1)

    def draw(
        self, *, before: str | None = None, after: str | None = None, constants: bool | None = None
    ) -> Drawing:
        """Draw the merged graph, or the graph `before` or `after` the rule of that name."""
        from mnnjax.runtime.workbench.drawing import draw

        if before and after:
            raise InputError("expected either before or after, got both")
        title = f"Graph before {before}" if before else f"Graph after {after or 'merging'}"
        graph = self.before(before) if before else self.after(after) if after else self.merged
        model = BaseModel(replace(graph, described={}), self._model.options)
        return draw(title, graph, infer_partially(model, self._inference.shapes), constants)

    def assembly(self, op: str) -> str:
        """Return the assembly of the generated kernels that compute the op named `op`."""
        check_name(op, self._launches, "expected an op that has a generated kernel, got")
        assert self._traced.target is not None
        kernels = dict.fromkeys(launch.get_kernel(self._traced.target) for launch in self._launches[op])
        return "\n".join(compile_to_assembly(kernel.generate_module(), kernel.target) for kernel in kernels)

    @cached_property
    def _launches(self) -> dict[str, list[Launch]]:
        """By the name of the op that each is attributed to."""
        launches: dict[str, list[Launch]] = {}
        for call in self._traced.kernel_calls:
            for launch, equation in call.launches:
                if scope := find_scope(str(equation.source_info.name_stack), self._names):
                    launches.setdefault(self._names[scope], []).append(launch)
        return launches

    def _get_rule_index(self, rule: str) -> int:
        check_name(rule, RULES, "there is no merge rule")
        return list(RULES).index(rule)

    def _merge_with_first_rules(self, count: int) -> Graph:
        return merge(self._model.runnable, self._inference.inferred, {*self._skipped, *list(RULES)[count:]})

    @cached_property
    def _traced(self) -> Traced:
        """The program of one micro-batch, traced but not compiled."""
        graph, options = self._model.runnable.pruned(), self._model.options
        infer = memoize_inference(graph, options)
        with isolate_jax_context():
            plan = plan_batch(graph, self._shapes, options, infer)
            options = replace(options, threads=plan.threads)
            return infer_merge_and_trace(
                graph, plan.shapes, options, None, infer(plan.shapes), merges_calls=False
            )

    @cached_property
    def jaxpr(self) -> Listing:
        text = self._traced.jaxpr.pretty_print(name_stack=True, use_color=False)
        return listing.annotate_jaxpr(text, self._names)

    @cached_property
    def stablehlo(self) -> Listing:
        text = self._model._get_exact_program(self._shapes).stablehlo()
        return listing.annotate_stablehlo(text, self._names)

    @cached_property
    def hlo(self) -> Listing:
        return listing.annotate_hlo(self._model._get_exact_program(self._shapes).hlo(), self._names)


def _describe_launches(launches: list[Launch]) -> dict[str, Any]:
    last = launches[-1]
    output, task_count = last.arguments.get("output"), sum(launch.task_count for launch in launches)
    return {
        "form": ", ".join(dict.fromkeys(launch.name for launch in launches)),
        "schedule": ", ".join(filter(None, [last.description, f"{task_count} task{'s' * (task_count > 1)}"])),
        "epilogue": str(output.epilogue) if output else "",
    }


def _describe_node(node: Node, inferred: ShapeInferenceResult) -> dict[str, Any]:
    shape = list(node.weights["weight"].shape) if "weight" in node.weights else None
    cells = nodes.get_identity_cells(node) | {"schedule": None, "epilogue": None}
    return cells | {"weight": shape, "result": inferred.specs.get(node.outputs[0])}


def _summarize_events(events: list[Event]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The firings, and the near misses that no later firing on the same op made up for."""
    fired = {(e.rule, e.node.name): e for e in events if e.reason is None}.values()
    last = {event.node.name: event for event in events}
    declined = {(e.rule, e.node.name): e for e in events if e.reason and last[e.node.name].reason}
    return (
        [nodes.get_identity_cells(event.node) | {"rule": event.rule} for event in fired],
        [nodes.get_identity_cells(e.node) | {"rule": e.rule, "reason": e.reason} for e in declined.values()],
    )
