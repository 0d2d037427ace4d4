"""Say what to do next about a log, whether or not its cause is known."""

from engine.case import Finding
from engine.diagnostics.clues import Clues

_OF_ONE_NODE = "tensor-rank-unsupported", "invalid-arg-at-load", "invalid-arg-named-node", "invalid-arg-fused-node"
_OF_THE_INSTALLATION = "provider-not-in-build", "stale-runtime-dll", "dll-load-failed", "numpy-abi", "old-vc-runtime"
_COMMANDS = {"Python": "python SCRIPT.py", ".NET": "PROGRAM.exe"}


def suits_probe(clues: Clues, findings: list[Finding]) -> bool:
    """Return whether one node of the model is the likely cause, which a probe can find."""
    return findings[0].id in _OF_ONE_NODE if findings else bool(clues.operator and clues.names_runtime)


def next_steps(clues: Clues, findings: list[Finding], *, has_codes: bool) -> list[str]:
    """Return at least one step, in the terms of the program's own language."""
    capture = f"'dmlchat capture -- {_COMMANDS.get(clues.language or '', 'PROGRAM')}'"
    probe = ["Run 'dmlchat probe MODEL.onnx', which looks for the first node that fails on your GPU."]
    steps = probe * suits_probe(clues, findings)
    if findings:
        if findings[0].id in _OF_THE_INSTALLATION:
            steps.append(f"After the fix, check the result with {_doctor(clues)}.")
        return [
            *steps,
            f"If the fix does not help, run the program with {capture}, which writes a report for its makers.",
        ]
    whole_log = "give the whole log, from the program's start to its last error"
    if not clues.message and not has_codes:
        return [
            f"If something did fail, {whole_log}, with the output of 'pip list'. Or run the program with {capture}."
        ]
    if not clues.names_runtime:
        return [
            f"No error here names ONNX Runtime, so this may be another program's failure. If it is not, {whole_log}."
        ]
    return [
        *_narrowing(clues),
        *steps,
        f"Update the runtime and the graphics driver, and check the installation with {_doctor(clues)}.",
        f"Search ONNX Runtime's bug tracker for the message. {capture} gathers what a new bug report needs.",
    ]


def _doctor(clues: Clues) -> str:
    python, folder = "'dmlchat doctor --python EXE'", "'dmlchat doctor --folder DIR'"
    return {"Python": python, ".NET": folder}.get(clues.language or "", f"{python} or {folder}")


def _narrowing(clues: Clues) -> list[str]:
    steps = []
    if clues.status == "INVALID_ARGUMENT" and clues.stage != "load":
        steps.append("Compare the names, types and shapes of your inputs with those that the model declares.")
    if clues.stage == "load":
        steps.append("For a GenAI model, run 'dmlchat check FOLDER', which looks for missing and damaged files.")
    if clues.provider != "CPU" and clues.stage != "import":
        suspect = clues.provider or "the execution provider"
        steps.append(f"Run the same model on the CPU. If that works, the fault lies with {suspect} or its driver.")
    return steps
