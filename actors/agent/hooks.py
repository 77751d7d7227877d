"""Runs users' functions that shape an assignment: the one that instructs it, and its guards."""

from dataclasses import replace
from functools import partial

from callboard.actors.agent import validation
from callboard.actors.agent.effects import Returned, RunGuards, WriteInstructions
from callboard.actors.agent.refs import TaskRefs
from callboard.actors.agent.resolved import ResolvedAgent
from callboard.actors.context import Context, Validation
from callboard.actors.threads import in_thread
from callboard.actors.tools.type_shape import marks_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import Files, files_in
from callboard.contracts.values import plain


async def write_instructions(
    agent: ResolvedAgent, effect: WriteInstructions, context: Context, refs: TaskRefs
) -> Returned:
    known, _, checked_input = effect.call_context.validation
    assert agent.instructor
    await refs.load(files_in([effect.input, checked_input, context.history], known))
    own = replace(context, history=refs.with_files(context.history))
    if not isinstance(text := await agent.instructor(effect.input, own), str):
        message = f"Their function returned {type(text).__name__}. Return a str."
        raise CallboardError("agent_error", message)
    return Returned(plain(text, "Their text"), refs.made, refs.made_refs)


async def run_guards(
    agent: ResolvedAgent, effect: RunGuards, context: Context, refs: TaskRefs
) -> Returned:
    """Return the output as the last guard left it. A refusal is raised, as a ToolError."""
    output, marks, files = effect.output, dict(effect.call_context.validation.marks), Files()
    await refs.load(files_in([output, context.history], marks))
    context = replace(context, history=refs.with_files(context.history))
    for owner in effect.owners:
        if not (guard := agent.guards.get(owner)):
            raise CallboardError("not_allowed", f"That of {owner} has been removed from the team.")
        returned = await guard(output, replace(context, _validation=Validation(marks)))
        stored = files.take_from(returned, "Its result")
        if stored == output:
            continue
        if stored is None:
            raise CallboardError(
                "agent_error", "It returned None. Return the value, changed or not."
            )
        output, marks = stored, marks | files.marks | marks_of(returned)
        refs.made |= files.blobs
        await refs.load(files_in(output, marks))
        if effect.shape:
            checked = await in_thread(
                partial(validation.check_any, effect.shape, returned, output, marks)
            )
            if checked.error is not None:
                message = f"What it returned does not fit `output`: {checked.error}"
                raise CallboardError("invalid_output", message)
            output, marks = checked.value, marks | checked.marks
            refs.made |= checked.blobs
    return Returned(output, refs.made, marks=marks)
