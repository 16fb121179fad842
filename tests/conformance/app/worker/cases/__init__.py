"""The workflows of the conformance suite. Every backend runs this same code."""

from cases import (
    alerts,
    cells,
    children,
    cloudflare_engine,
    composition,
    costs,
    effects,
    events,
    exact_values,
    failures,
    finding,
    generated,
    generations,
    inspected,
    leftovers,
    limits,
    pipelines,
    retries,
    steps,
    streams,
    tangles,
    undo,
    values,
)
from flarestep import Registry, Workflow

registry = Registry(
    value
    for module in (
        alerts,
        cells,
        children,
        cloudflare_engine,
        composition,
        costs,
        effects,
        events,
        exact_values,
        failures,
        finding,
        generated,
        generations,
        inspected,
        leftovers,
        limits,
        pipelines,
        retries,
        steps,
        streams,
        tangles,
        undo,
        values,
    )
    for value in vars(module).values()
    if isinstance(value, Workflow)
)
