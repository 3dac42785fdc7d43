"""A plan in words."""

from dataclasses import astuple

from rowmill.planning.plan import Estimate
from rowmill.planning.subject import active_parameters, parameters
from rowmill.planning.wording import spell_rates, spell_seconds, table
from rowmill.sizes import spell_bytes


def describe(plan: Estimate) -> str:
    site, replica = plan.site, plan.site.replica
    size, active = parameters(replica.network), active_parameters(replica.network)
    count = f"{_count(size)} parameters" + (f", {_count(active)} active" if active < size else "")
    heading = (
        f"{replica.settings.model} ({count}) on {site.name}, "
        f"with {spell_bytes(site.free_bytes)} free"
    )
    if plan.workers > site.workers:
        heading += "\nEach device holds a whole replica, so the memory below is for one of them."
    blocks = [heading, _memory(plan), f"{_tokens(plan)}\n{_time(plan)}".strip(), _verdict(plan)]
    return "\n\n".join([*blocks, *(["\n".join(plan.notes)] if plan.notes else [])])


def _count(size: int) -> str:
    return f"{size / 1e9:,.1f} billion" if size >= 1e9 else f"{size / 1e6:,.1f} million"


def _memory(plan: Estimate) -> str:
    rows = [["precision", "weights", "cache", "scratch", "runtime", "peak", "fits"]]
    for name, memory in plan.memory.items():
        sizes = (*astuple(memory.footprint), memory.footprint.peak_bytes)
        mark = "> " if name == plan.site.replica.precision else ""
        rows.append([mark + name, *map(spell_bytes, sizes), "yes" if memory.fits else "no"])
    return table(rows)


def _tokens(plan: Estimate) -> str:
    counts = plan.counts()
    prompts, tokens = counts["prompts"], counts["prompt_tokens"]
    text = f"Tokens: {tokens:,} in {prompts:,} prompt{'s' * (prompts != 1)}"
    if (computed := counts["computed_prompt_tokens"]) < tokens:
        text += f", of which {computed:,} are computed once prefixes are shared"
    if not plan.site.replica.network.shape.causal:
        return f"{text}."
    written = counts["output_tokens"]
    return text + (f"; up to {written:,} new." if written else "; labels are scored.")


def _time(plan: Estimate) -> str:
    if plan.timing is None:
        return ""
    phases, measured = plan.timing.phases, plan.timing.measured
    text = "Time" if plan.fits else "Time, if it did fit"
    text += f": {'about' if measured else 'at least'} {spell_seconds(phases.whole.seconds)}"
    if phases.decode.seconds:
        text += (
            f" ({spell_seconds(phases.prefill.seconds)} to read, then "
            f"{spell_seconds(phases.decode.seconds)} if every output takes all its tokens)"
        )
    source = "measured here" if measured else "by its datasheet"
    workers = f" for each of {plan.workers} workers" if plan.workers > 1 else ""
    return (
        f"{text}, after loading.\nIt is bound by {phases.whole.bound}, at "
        f"{spell_rates(plan.timing.rates)}{workers}, {source}."
    )


def _verdict(plan: Estimate) -> str:
    if plan.fits:
        return f"It fits in {plan.site.replica.spelled_precision}."
    return "\n  ".join([f"It does not fit. {plan.reason}", *plan.advice])
