"""`oblivion distill`: train a fusion's host to predict as the fusion does, and write it as one ordinary model.

A fusion is a host model joined by donor models. It predicts over the host's vocabulary, so it is an exact teacher for a
copy of the host, the student. Until the command ends, it works in the folder `<out>.distill`:

```text
job.json        what a later command must match in order to go on
replies.jsonl   the replies that the teacher has sampled
host/NAME/      the host, as the fusion holds it
student/NAME/   the trained student, and beside it the checkpoints of `train`
```
"""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..base_errors import InputError, require_positive
from ..checkpoints.source import Source
from ..data.documents import Documents
from ..data.prompts import PromptReader, is_prompt
from ..data.rows import RowMaker
from ..evaluating.comparing import Comparison
from ..evaluating.data_sets import read_data_sets
from ..evaluating.evaluation import MAX_NEW_TOKENS, evaluate_against
from ..evaluating.results import EvalResult, describe
from ..evaluating.rivals import Contender
from ..evaluating.runner import Runner
from ..evaluating.store import ResultStore
from ..publishing.card import write_card
from ..training import ranks
from ..training.identity import Identity, hash_values, require_same_identity
from ..training.record import RECORD_FOLDER
from ..training.settings import Settings, Teaching
from ..training.train import run_training
from ..training.trainable import require_peft
from ..utils.console import note
from ..utils.files import PathLike, lock_folder, new_folder, read_json, require_new, require_space, write_text
from .host import require_teacher, write_host, write_published
from .lessons import Lessons, complete, hold_out, invent_prompts, unseen

JOB_FORMAT_VERSION = 1
JOB_FILE = "job.json"
VERDICT_FILE = "eval.json"
TOKENS_WITHOUT_DATA = 200_000
TEMPERATURE = 0.8


def distill(
    model: Any,
    out: PathLike,
    *,
    data: Any = None,
    eval_data: Any = None,
    tokens: int | None = None,
    epochs: float | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    full: bool = False,
    lora_rank: int = 16,
    quantize: str | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    activation_checkpointing: bool = False,
    save_minutes: float = 2.0,
    seed: int = 0,
    column: str | None = None,
    report_to: str | Sequence[str] = (),
    device: str | None = None,
    dtype: str | None = None,
) -> Path:
    """Teach the host of the fusion `model` what the fusion predicts, and write it to the new folder `out`.

    The same call resumes a run that was stopped. The options that are not listed here are those of `train`.

    Args:
        data: Prompts, questions, conversations or text. The fusion writes a reply to each prompt that has none.
            Without data, it writes the prompts too.
        eval_data: Data on which to compare the host, the fusion and the student. By default a few documents are held
            out for that.
        tokens: How many tokens to train on. By default one pass, or about 200,000 without data.
        max_new_tokens: The most tokens in a sampled reply.
        full: Train all weights, in place of LoRA on the text layers.
        quantize: "4bit" or "8bit". Quantises the teacher and the student's frozen layers while they train.
    """
    require_positive(max_new_tokens=max_new_tokens)
    if ranks.take_fsdp_request():
        raise InputError("`distill` cannot shard its models. Launch it with launch/ddp.yaml.")
    if column is not None and data is None and eval_data is None:
        raise InputError("--column names a column of the data for --data, and there is none.")
    out = require_new(out)
    fusion = Source(model, device=device, dtype=dtype)
    require_teacher(fusion)
    given = None if data is None else Documents(data, column, max_tokens=tokens, reader=PromptReader)
    settings = Settings(
        data=data,
        tokens=tokens,
        epochs=epochs,
        seq_len=seq_len,
        batch_size=batch_size,
        learning_rate=learning_rate,
        full=full,
        lora=not full,
        lora_rank=lora_rank,
        quantize=quantize,
        packing=False,  # a donor may not keep documents apart where its host does
        activation_checkpointing=activation_checkpointing,
        save_minutes=save_minutes,
        seed=seed,
        report_to=report_to,
    )
    # All that can be refused is refused before the teacher spends hours on its replies.
    settings.trained_parts(fusion.name, fusion.config.host_config, has_media=False)
    if settings.lora:
        require_peft()
    to_score = None
    if eval_data is not None:
        to_score = Documents(eval_data, held_out=True)
        RowMaker(fusion, seq_len).check(to_score)
    require_space(out, 3 * fusion.weight_bytes())

    ranks.connect(fusion.on_gpu)
    job = _Job(fusion, out, settings, given, to_score, max_new_tokens)
    with ranks.on_first_rank(lambda: lock_folder(job.claim_folder())):
        job.run()
    if ranks.rank() == 0:
        shutil.rmtree(job.folder)
    return out


@dataclass
class _Job:
    """One distillation. Each step is skipped if its result is in the folder already."""

    fusion: Source
    out: Path
    settings: Settings
    given: Documents | None
    to_score: Documents | None
    max_new_tokens: int

    @property
    def folder(self) -> Path:
        return self.out.with_name(f"{self.out.name}.distill")

    @property
    def host_folder(self) -> Path:
        return self.folder / "host" / Path(self.fusion.config.host or "host").name

    @property
    def student_folder(self) -> Path:
        return self.folder / "student" / self.out.name

    def claim_folder(self) -> Path:
        """Make the working folder, or check that the one which is there belongs to this very job."""
        identity = self._identity()
        job_file = self.folder / JOB_FILE
        if job_file.is_file():
            require_same_identity(self.folder, read_json(job_file), identity)
        elif self.folder.exists():
            raise InputError(f"{self.folder} is in the way: `distill` works there. Choose another output folder.")
        else:
            with new_folder(self.folder) as draft:
                write_text(draft / JOB_FILE, json.dumps(identity, indent=2) + "\n")
        return self.folder

    def _identity(self) -> Identity:
        """What decides the lessons. The training run checks its own settings."""
        return {
            "format_version": JOB_FORMAT_VERSION,
            "model": hash_values([self.fusion.fingerprint, self.fusion.fields]),
            "data": None if self.given is None else self.given.digest,
            "tokens": self.settings.tokens,
            "max_new_tokens": self.max_new_tokens,
            "seed": self.settings.seed,
        }

    def run(self) -> None:
        """Sample, train, compare and write. Only the training is shared among the ranks."""
        is_first = ranks.rank() == 0
        if is_first:
            if not self.host_folder.exists():
                write_host(self.fusion, self.host_folder)
            lessons = self._lessons()
        ranks.wait_for_all()
        if not is_first:
            lessons = self._lessons()  # from the replies that the first rank has stored

        sampled_count = lessons.training.count - lessons.given_count
        self.settings.teaching = Teaching(self.fusion, lessons.given_count, sampled_count)
        self.settings.eval_data = lessons.held_out
        run_training(self.fusion.open_other(self.host_folder), lessons.training, self.student_folder, self.settings)
        if is_first:
            self._write(self._compare(lessons.held_out))

    def _lessons(self) -> Lessons:
        tokens = self.settings.tokens
        store = ResultStore(self.folder / "replies.jsonl")
        teacher = Runner(self.fusion, store, self.settings.seq_len, batch_size=None, temperature=TEMPERATURE)
        with torch.random.fork_rng():
            torch.manual_seed(self.settings.seed)
            documents = self.given or invent_prompts(teacher, tokens or TOKENS_WITHOUT_DATA, self.settings.seed)
            lessons = complete(documents, teacher, tokens, self.max_new_tokens)
        if self.to_score is None:
            return hold_out(lessons)
        return lessons._replace(held_out=unseen(self.to_score, lessons.training))

    def _compare(self, held_out: Documents | None) -> EvalResult:
        """The result of `eval` for the student, beside the host and the fusion. It has only the host to beat."""
        if held_out is None:
            note("Nothing was held out, so there is no verdict. Score the student with `oblivion eval`.")
            return EvalResult()
        rivals = [
            Contender("host", self.fusion.config.host, self.fusion.open_other(self.host_folder)),
            Contender("fusion", self.fusion.credit, self.fusion, counts_in_verdict=False),
        ]
        sets = read_data_sets(held_out, column=None, limit=None, max_new_tokens=self.max_new_tokens)
        comparison = Comparison(sets, self.settings.seq_len, reuse=False)
        result = evaluate_against(self.fusion.open_other(self.student_folder), rivals, comparison, role="student")

        sentences = [result["verdict"], *_describe_lead_kept(result)]
        has_sampled_replies = self.given is None or any(map(is_prompt, self.given))
        if self.to_score is None and has_sampled_replies:
            sentences.append("The fusion wrote some of these replies itself, so pass --eval-data for a fair verdict.")
        result["verdict"] = " ".join(sentences)
        return result

    def _write(self, result: EvalResult) -> None:
        student = self.fusion.open_other(self.student_folder)
        with new_folder(self.out) as folder:
            write_published(student, folder)
            shutil.copytree(self.student_folder / RECORD_FOLDER, folder / RECORD_FOLDER)
            write_text(folder / RECORD_FOLDER / VERDICT_FILE, json.dumps(result, indent=2) + "\n")
            write_card(folder, student, result, name=self.out.name)
        if result:
            note(describe({key: value for key, value in result.items() if key in ("models", "sets", "verdict")}))


def _describe_lead_kept(result: EvalResult) -> list[str]:
    """A sentence on how much of the fusion's lead over the host the student keeps, if there is such a lead."""
    host, fusion, student = (model.get("bits_per_byte") for model in result["models"])
    if host is None or fusion is None or student is None or fusion >= host:
        return []
    kept = (host - student) / (host - fusion)
    if kept <= 0:
        return ["In bits per byte, it keeps none of the fusion's lead over the host."]
    return [f"In bits per byte, it keeps {kept:.0%} of the fusion's lead over the host."]
