"""Metrics in logs, as frameworks print them."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_training import JobState, Training
from prefect_training.jobs.records import Attempt
from prefect_training.training.metric_reader import MetricReader

ATTEMPT = Attempt(name="a", kind="Training", identity="i", number=1, scope="", folder="", fingerprint="")


class Log:
    """Hands a log out in pieces, as a back end does."""

    def __init__(self, text, size):
        self.content, self.size = text.encode(), size

    def read_log(self, attempt, cursor):
        piece = self.content[int(cursor or 0) :][: self.size]
        return piece, str(int(cursor or 0) + len(piece))


def reader(text, name="loss", source=None, size=1 << 20, state=JobState.COMPLETED):
    found = MetricReader(Training(command="fit", metrics={name: source}), Log(text, size), ATTEMPT)
    found.read(state)
    return found


def history(text, name="loss", **options):
    return reader(text, name, **options).history[name]


def bars(losses, batches):
    """As Lightning draws them: each epoch's bar shows the last epoch's value until validation has run."""
    draws, shown = [], ""
    for epoch, loss in enumerate(losses):
        bar = f"\rEpoch {epoch}: 50%|##  | {{}}/{batches} [00:01<00:01, 9.5it/s, v_num=0{{}}]"
        draws += [bar.format(batch, shown) for batch in range(batches + 1)]
        draws.append(bar.format(batches, shown := f", val_loss={loss}"))
    return "".join(draws) + "\n"


@pytest.mark.parametrize(
    ("text", "name", "values"),
    [
        ("{'eval_loss': '0.4127', 'epoch': '1'}", "eval_loss", [0.4127]),
        ('{"val/loss": 0.31, "step": 40}', "val/loss", [0.31]),
        ("loss: 0.5\nloss: inference\nloss=nano", "loss", [0.5]),
        ("val_loss=0.3 loss=0.9 val_loss_ema=0.1", "val_loss", [0.3]),
        ("train/loss=1 val-loss=2 a.loss=3 loss=4", "loss", [4]),
        (
            "loss=tensor(0.5, device='cuda:0') loss=np.float32(2e-3) loss=tensor([1.])",
            "loss",
            [0.5, 0.002, 1],
        ),
        ("loss=tensor([0.5, 0.7])", "loss", []),
        ("***** eval metrics *****\n  eval_loss     =     0.25", "eval_loss", [0.25]),
        ("│   test_loss   │   0.125   │", "test_loss", [0.125]),
        ("\x1b[32mloss\x1b[0m: \x1b[1m0.5\x1b[0m\r\nloss: 0.5\r\n", "loss", [0.5, 0.5]),
        ("Acc@1: 75.5% Acc@5: 92.", "Acc@1", [75.5]),
        ("loss=1,234.5 loss=0,5 loss=3/10 loss=12:30 loss=1.2k loss=1.5e- loss=0.12… loss=1..5", "loss", []),
        ("Epoch: 1/2... loss: 0.41... val_loss: 0.5...", "loss", [0.41]),
        ("| loss | 0.9 | 0.5 |\n| loss | 0.25 | lower is better |", "loss", [0.25]),
        ("Epoch 1/3 [12s] loss: 0.9\nEpoch 2/3 [11s] loss: 0.5\n", "loss", [0.9, 0.5]),
    ],
)
def test_what_frameworks_print(text, name, values):
    assert history(text, name) == values


def test_a_run_that_diverges_ends_in_nan_unless_its_best_is_taken():
    text = "loss=tensor(0.5)\nloss=tensor(nan)\n"
    assert math.isnan(reader(text).values["loss"])
    assert reader(text, source={"take": "Min"}).values == {"loss": 0.5}


def test_a_pattern_that_stops_short_of_the_exponent_still_reads_the_number():
    assert history("lr 5.5e-05", source=r"lr ([\d.]+)") == [5.5e-05]


@pytest.mark.parametrize("batches", [1, 4, 16])
@pytest.mark.parametrize("size", [7, 1 << 20])
def test_a_redraw_is_not_a_step(batches, size):
    losses = [0.8, 0.5, 0.3, 0.1]
    assert history(bars(losses, batches), "val_loss", size=size) == losses


def test_a_bar_with_a_running_loss_gives_a_step_for_each_pass():
    passes = ["".join(f"\r{n}0%|#| {n}/4 [00:01, loss={epoch}.{n}]" for n in range(1, 5)) for epoch in (2, 1)]
    assert history("\n".join(passes) + "\n") == [2.4, 1.4]


def test_the_best_is_taken_from_one_bar_over_all_epochs_but_not_from_running_values():
    bar = "".join(f"\r{n}0%|#| {n}/3 [00:01<00:01, loss={loss}]" for n, loss in enumerate([0.9, 0.2, 0.4], 1))
    assert reader(bar + "\n", source={"take": "min"}).values == {"loss": 0.2}
    assert reader((bar + "\n") * 2, source={"take": "min"}).values == {"loss": 0.4}


@pytest.mark.parametrize("bar", ["━━━━ 0s 2ms/step", "[====] - 0s 2ms/step"])
def test_keras_gives_a_step_for_each_epoch_even_on_a_plateau(bar):
    draws = "".join(f"\b\b\r {n}/4 {bar} - loss: 0.1" for n in range(1, 5))
    text = f"Epoch 1/3\n{draws}\r4/4 {bar} - loss: 0.5 - val_loss: 0.7\n" * 3
    assert (history(text), history(text, "val_loss")) == ([0.5] * 3, [0.7] * 3)


def test_a_line_printed_behind_a_bar_is_a_step():
    assert history("".join(f"\r{n}0%|#| {n}/3 [00:01<?, ?it/s]loss: 0.5\n" for n in range(3))) == [0.5] * 3


def test_a_bar_that_echoes_a_printed_value_adds_no_step():
    assert history("loss=0.41273\n" + "\r10%|#| 1/9 [00:01, loss=0.413]" * 5 + "\n") == [0.41273]


@pytest.mark.parametrize("filler", ["x ", "x", "="])
@pytest.mark.parametrize("before_the_limit", [3, 8, 12, 4096 + 8])
def test_a_number_at_the_read_limit_is_never_cut(filler, before_the_limit):
    start = (filler * (2 << 20))[: (2 << 20) - before_the_limit]
    read = history(f"{start} loss=12345.678 {'y' * 9000}\n")
    # Where an endless line has no gap to cut it at, a number may be lost, but is never misread.
    assert read == [12345.678] or (read == [] and before_the_limit > 4096 and filler != "x ")


@pytest.mark.parametrize(("state", "values"), [(JobState.COMPLETED, [1, 12]), (JobState.PREEMPTED, [1])])
def test_a_killed_job_may_have_stopped_within_a_number(state, values):
    assert history("loss=1\nloss=12", state=state) == values


@given(st.lists(st.floats(allow_nan=False)), st.sampled_from(["\n", "\r\n"]), st.integers(1, 40))
def test_where_the_pieces_end_changes_nothing(numbers, end, size):
    assert history("".join(f"é loss: {number!r}{end}" for number in numbers), size=size) == numbers


def test_the_names_that_were_seen_are_listed():
    assert (
        reader("{'eval_loss': '0.4', 'epoch': 1}\n").names_seen()
        == "The log has numbers named eval_loss, epoch."
    )
