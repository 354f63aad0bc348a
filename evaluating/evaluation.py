"""`oblivion eval`: a model's loss and accuracy on held-out data, and for a fusion, whether it beats its parents.

A fusion is a host model joined to donor models by seams, and the host and the donors are its parents. A seam's gate
scales its effect, and a closed gate (0) turns the seam off.
"""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..base_errors import InputError, require_positive
from ..checkpoints.source import Source
from ..data.rows import RowMaker
from ..utils.files import PathLike
from ..utils.models import seams_of
from .caps import CapCounter, counting_caps
from .comparing import Comparison
from .data_sets import DataSet, read_data_sets
from .measurement import EvalSet
from .results import EvalResult, ModelResult, SeamResult
from .rivals import Contender, equals_closed_fusion, find_parents
from .runner import Runner
from .scoring import Scores
from .verdict import Record

MAX_EXPONENT = 700  # `math.exp` overflows soon after
MAX_NEW_TOKENS = 512


def eval(
    model: Any,
    data: Any = None,
    *,
    tasks: str | Sequence[str] = (),
    limit: int | None = None,
    samples: PathLike | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    shots: int | None = None,
    chat_template: bool = True,
    reuse: bool = True,
    seq_len: int | None = None,
    batch_size: int | None = None,
    column: str | None = None,
    gates: float | dict[str, float] | None = None,
    parents: Sequence[PathLike] = (),
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
) -> EvalResult:
    """Measure a model's loss and accuracy. A fusion is compared with each of its parents alone, on the same rows.

    Args:
        data: Texts, conversations or questions. Each entry of a list of paths or data sets is a set of its own.
        tasks: Tasks of lm-evaluation-harness, by name or as YAML files. Each is a set. A string may list several.
        limit: The most rows of each set. They are a random sample, and always the same.
        samples: A JSON Lines file to write, with every model's answer to each question.
        max_new_tokens: The most tokens in a reply to a question of `data`.
        shots: How many solved examples come before each question of `tasks`. By default, what each task says.
        chat_template: Whether the prompts of `tasks` are put in each model's chat template.
        reuse: Whether the parents' results are kept on this machine, and used again.
        parents: The folders of parents that have moved since they were fused.
        quantize: "8bit" or "4bit", to hold the weights in less memory. The parents are quantised too.

    Returns:
        `sets`, each with its `name` and its `models`, which have a `role`, `bits_per_byte`, and `accuracy` if the set
        has questions. For all of `data` together, `loss` in nats per token with its `loss_interval`, `perplexity`,
        `bits_per_byte`, and the numbers of `tokens` and `documents`.

        For a fusion also the `verdict` in words, its `winner`, and `models` with their sizes and speeds. With `data`,
        `host_loss`, with every gate closed, and what each of the `seams` adds. docs/evaluating.md lists every key.
    """
    require_positive(batch_size=batch_size, limit=limit, max_new_tokens=max_new_tokens)
    task_names = _split_task_names(tasks)
    if not task_names and (shots is not None or not chat_template):
        raise InputError("--shots and --no-chat-template are for --tasks, and there are none.")
    if not task_names and data is None:
        raise InputError("There is nothing to score. Pass --data or --tasks.")
    source = Source(model, device=device, dtype=dtype, quantize=quantize).with_gates(gates)
    if parents and not seams_of(source.config):
        raise InputError(f"{source.credit} is not a fusion, so it has no parents to name.")
    samples_path = None if samples is None else _check_samples_path(samples)

    sets: list[EvalSet] = []
    if data is not None:
        sets += read_data_sets(data, column, limit, max_new_tokens)
    if task_names:
        sets += _read_tasks(task_names, limit, shots, chat_template)
    comparison = Comparison(sets, seq_len, batch_size, reuse)
    return evaluate_against(source, _find_rivals(source, parents), comparison, samples_path)


def evaluate(source: Source, data: object, parents: Sequence[PathLike]) -> EvalResult:
    """`eval` with its defaults, once the model is found. `data` may be `Documents`, or a list of them."""
    sets = read_data_sets(data, column=None, limit=None, max_new_tokens=MAX_NEW_TOKENS)
    return evaluate_against(source, _find_rivals(source, parents), Comparison(sets))


def compare(source: Source, parents: Sequence[PathLike]) -> list[ModelResult]:
    """The `models` of a fusion's `eval`, with the figures that need no data."""
    return evaluate_against(source, find_parents(source, parents), Comparison([]))["models"]


def evaluate_against(
    source: Source,
    rivals: Sequence[Contender],
    comparison: Comparison,
    samples: Path | None = None,
    role: str | None = None,
) -> EvalResult:
    """`eval` with any rivals. `role` is what the results call the model, by default "fusion" or "model"."""
    is_fusion = bool(seams_of(source.config))
    subject = Contender(role or ("fusion" if is_fusion else "model"), source.credit, source)
    data_sets = {index: eval_set for index, eval_set in enumerate(comparison.sets) if isinstance(eval_set, DataSet)}
    for data_set in data_sets.values():  # before anything slow
        RowMaker(source, comparison.seq_len).check(data_set.documents)

    rival_records = [comparison.measure_rival(rival) for rival in rivals]
    runner = comparison.runner(source)
    with counting_caps(runner.model) as caps:
        record = comparison.measure_subject(subject, runner)
    if rivals:
        record.cost = runner.cost()
    if samples is not None:
        comparison.write_samples(samples, [*rival_records, record])

    result = EvalResult()
    if data_sets:
        scores = _pool_losses(record, data_sets)
        result = _summarize_loss(scores)
        if is_fusion:
            closed = _score_closed(runner, data_sets, record, rival_records)
            result["host_loss"] = closed.mean_loss().mean
            result["seams"] = _summarize_seams(runner, list(data_sets.values()), scores, closed, caps)
    result.update(comparison.summarize(record, rival_records))
    return result


def _split_task_names(tasks: str | Sequence[str]) -> list[str]:
    entries = [tasks] if isinstance(tasks, str | Path) else tasks
    names = [name.strip() for entry in entries for name in str(entry).split(",")]
    return [name for name in dict.fromkeys(names) if name]


def _read_tasks(names: list[str], limit: int | None, shots: int | None, chat_template: bool) -> Sequence[EvalSet]:
    if shots is not None and shots < 0:
        raise InputError(f"shots must be 0 or more, not {shots}.")
    if find_spec("lm_eval") is None:
        raise InputError("--tasks needs the `tasks` extra, or `pip install lm-eval`.")
    from .tasks import read_task_sets

    return read_task_sets(names, limit, shots, chat_template)


def _check_samples_path(samples: PathLike) -> Path:
    """The file of samples replaces only an earlier one, so that a slip cannot cost the user their data."""
    path = Path(samples).expanduser()
    if path.exists():
        is_samples = False
        if path.is_file():
            with path.open("rb") as file:
                is_samples = file.read(len(b'{"set": ')) in (b"", b'{"set": ')
        if not is_samples:
            raise InputError(f"{samples} exists, and is no file of samples. Choose another name for --samples.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _find_rivals(source: Source, parents: Sequence[PathLike]) -> list[Contender]:
    return find_parents(source, parents) if seams_of(source.config) else []


def _pool_losses(record: Record, data_sets: dict[int, DataSet]) -> Scores:
    return Scores.of([loss for index in data_sets for loss in record.measurements[index].losses.values()])


def _summarize_loss(scores: Scores) -> EvalResult:
    loss = scores.mean_loss()
    return EvalResult(
        loss=loss.mean,
        loss_interval=loss.interval,
        bits_per_byte=scores.bits_per_byte,
        perplexity=math.inf if loss.mean > MAX_EXPONENT else math.exp(loss.mean),
        tokens=int(scores.counts.sum()),
        documents=len(scores.counts),
    )


def _score_with_gates(runner: Runner, data_sets: Sequence[DataSet], label: str, gates: object) -> Scores:
    return Scores.of([loss for data_set in data_sets for loss in data_set.losses(runner, label, gates=gates).values()])


def _score_closed(runner: Runner, data_sets: dict[int, DataSet], fusion: Record, rivals: Sequence[Record]) -> Scores:
    """The fusion's loss with every gate closed. If its host is unchanged, that was measured already."""
    has_media = any(data_set.documents.has_media for data_set in data_sets.values())  # processors are not compared
    for rival in rivals:
        if rival.contender.role != "host" or not rival.measurements or has_media:
            continue
        host_scores = _pool_losses(rival, data_sets)
        has_same_tokens = host_scores.counts.equal(_pool_losses(fusion, data_sets).counts)
        if has_same_tokens and equals_closed_fusion(rival.contender, runner.source):
            return host_scores
    return _score_with_gates(runner, list(data_sets.values()), "With the gates closed", gates=0.0)


def _summarize_seams(
    runner: Runner, data_sets: Sequence[DataSet], scores: Scores, closed: Scores, caps: CapCounter
) -> dict[str, SeamResult]:
    seams = {}
    for name in runner.model.seams:
        without_seam = closed
        if len(runner.model.seams) > 1:
            without_seam = _score_with_gates(runner, data_sets, f"Without {name}", gates={name: 0.0})
        share = without_seam.excess_over(scores)
        seams[name] = SeamResult(share=share.mean, share_interval=share.interval, capped=caps.fraction(name))
    return seams
