"""The steps, the tasks that each is divided into, and the order in which they run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpu_check import kernel_tests, python_tests
from gpu_check.cases import Case, Operator, by_spec
from gpu_check.operators import operators_named
from gpu_check.programs import find_sanitizer
from gpu_check.settings import Settings
from gpu_check.tasks import Phase, Plan, Step, Task, skipped

PROGRAMS = "gpu_check.programs"
WITH_TORCH = "gpu_check.with_torch"
NO_CASE = "these operators have no case"
NO_PACKAGE = "the build has no Python package"


def small_cases(settings: Settings) -> Iterator[tuple[Operator, list[Case]]]:
    for operator in operators_named(settings.operators):
        for cases in by_spec(operator.small):
            yield operator, sized(settings, cases)


def sized(settings: Settings, cases: Sequence[Case]) -> list[Case]:
    return [case.shrunk() if settings.rehearsal else case for case in cases]


def torch_task(name: str, function: str, operator: Operator, cases: Sequence[Case]) -> Task:
    return Task(name, f"{WITH_TORCH}.{function}", (cases,), operator.name, torch=True)


def with_package(name: str, plan: Plan) -> Plan:
    """For a step that calls the Python package."""
    return lambda settings: plan(settings) if settings.has_package else skipped(name, NO_PACKAGE)


def machine(_settings: Settings) -> list[Task]:
    return [Task(name, f"{PROGRAMS}:describe", (name,)) for name in ("cards", "kernelgen", "software")]


def runs(settings: Settings) -> list[Task]:
    return [
        Task(cases[0].spec["name"], f"{PROGRAMS}:run", (cases,), operator.name)
        for operator, cases in small_cases(settings)
    ]


def commands(settings: Settings) -> Iterator[Task]:
    yield from runs(settings)
    for operator in operators_named(settings.operators):
        (case,) = sized(settings, operator.small[:1])
        yield Task(f"bench {operator.name}", f"{PROGRAMS}:bench", (case,), operator.name)


def prepare(settings: Settings) -> list[Task]:
    """Later operators take longest, so they start first."""
    return [
        Task(cases[0].spec["name"], "gpu_check.estimates:prepare", (cases,), operator.name)
        for operator in reversed(operators_named(settings.operators))
        for cases in by_spec(sized(settings, operator.timed))
    ] or skipped("prepare", NO_CASE)


def simulator(settings: Settings) -> list[Task]:
    return [
        torch_task(cases[0].spec["name"], "steps:simulator", operator, cases)
        for operator, cases in small_cases(settings)
    ]


def graph(settings: Settings) -> list[Task]:
    return [
        torch_task(cases[0].name, "steps:graph", operator, sized(settings, cases))
        for operator in operators_named(settings.operators)
        for cases in operator.graphs
    ] or skipped("graph", NO_CASE)


def package_step(name: str) -> Plan:
    return with_package(name, lambda _: [Task(name, f"{WITH_TORCH}.{name}:check", torch=True)])


def portable(settings: Settings) -> list[Task]:
    if settings.portable().target == settings.target:
        return skipped("portable", f"the other steps run only portable kernels on {settings.target}")
    plans = {"commands": runs, "simulator": STEPS["simulator"].plan, "graph": STEPS["graph"].plan}
    return [replace(task, portable=True, prefix=f"{name}: ") for name, plan in plans.items() for task in plan(settings)]


def sanitizer(settings: Settings) -> list[Task]:
    program = find_sanitizer()
    if settings.rehearsal or not program:
        return skipped("compute-sanitizer", "needs a GPU" if settings.rehearsal else "is not installed")
    tasks = [
        (operator, Task(f"{tool} {cases[0].spec['name']}", f"{PROGRAMS}:sanitize", (program, tool, cases)))
        for tool in ("racecheck", "memcheck")
        for operator, cases in small_cases(settings)
    ]
    return [
        replace(task, subject=f"portable {operator.name}", portable=True, prefix="portable: ")
        for operator, task in tasks
        if operator.has_wgmma_kernels and settings.portable().target != settings.target
    ] + [replace(task, subject=operator.name) for operator, task in tasks]


def launch(settings: Settings) -> list[Task]:
    if settings.rehearsal:
        return skipped("launch cost", "needs a GPU")
    return [
        Task(operator.name, f"{PROGRAMS}:launch", (operator.launched,))
        for operator in operators_named(settings.operators)
        if operator.launched
    ] or skipped("launch cost", NO_CASE)


def timing(settings: Settings) -> list[Task]:
    return [
        torch_task(operator.name, "timing:timing", operator, sized(settings, operator.timed))
        for operator in operators_named(settings.operators)
        if operator.timed
    ] or skipped("timing", NO_CASE)


def python(alone: bool) -> Plan:
    return with_package(
        "tests", lambda settings: python_tests.plan(settings, alone) or skipped("tests", "there is none")
    )


# The shares add up to the default budget. Within a phase, the steps with the longest tasks start first.
PHASES = (
    Phase(40, (Step("machine", machine, measures=True),)),
    Phase(120, (Step("portable", portable),)),
    Phase(
        220,
        (
            Step("generate", package_step("generate"), patience=4, measures=True),
            Step("python", python(alone=False), patience=4),
            Step("pool", package_step("pool"), patience=2, measures=True),
            Step("prepare", prepare, patience=2),
            Step("commands", commands),
            Step("simulator", with_package("simulator", simulator)),
            Step("graph", with_package("graph", graph)),
            Step("kernel-tests", kernel_tests.plan, patience=2),
            Step("sanitizer", sanitizer, patience=2),
        ),
    ),
    Phase(
        100,
        (
            Step("launch", launch, measures=True),
            Step("python-alone", python(alone=True), patience=2),
            Step("timing", with_package("timing", timing), patience=2, measures=True),
        ),
        alone=True,
    ),
)
STEPS = {step.name: step for phase in PHASES for step in phase.steps}


def phases_with(names: Sequence[str] | None) -> list[Phase]:
    """None names all the steps. `machine` always runs, and `timing` brings `prepare`."""
    chosen = {"machine", *(names or STEPS)}
    if "timing" in chosen:
        chosen.add("prepare")
    phases = (replace(phase, steps=tuple(step for step in phase.steps if step.name in chosen)) for phase in PHASES)
    return [phase for phase in phases if phase.steps]
