import threading

import pytest
import torch

from monai_ext.parallel import Layout
from monai_ext.workflows import FailedInputsError
from monai_ext.workflows.pipeline import Job, run_jobs


def test_reading_and_writing_overlap_with_the_network_and_stay_one_step_from_it():
    read, written = ([threading.Event() for _ in range(5)] for _ in range(2))
    running = [threading.Event() for _ in range(5)]

    def reader(index):
        def finish(results):
            assert index == 4 or running[index + 1].wait(30)
            written[index].set()
            return f"wrote {results[0].item()}"

        return lambda: read[index].set() or Job([torch.tensor(index)], finish)

    def network(batch):
        index = batch.item()
        running[index].set()
        assert index == 4 or read[index + 1].wait(30)
        assert not any(event.is_set() for event in read[index + 2 :])
        assert all(event.is_set() for event in written[: max(index - 1, 0)])
        return batch * 10

    report = run_jobs({str(index): reader(index) for index in range(5)}, network, Layout(), "Testing")
    assert report.done == {str(index): f"wrote {index * 10}" for index in range(5)}


def test_an_input_may_fail_at_any_stage():
    abandoned = []

    def reader(index):
        def read():
            return Job(
                [torch.tensor(index + 0 // index)], lambda _: str(1 // (index - 2)), lambda: abandoned.append(index)
            )

        return read

    with pytest.raises(FailedInputsError) as failure:
        run_jobs({f"scan {i}": reader(i) for i in range(4)}, lambda x: 1 // (x.item() - 1), Layout(), "Testing")
    assert failure.value.report.done == {"scan 3": "1"}
    assert all(reason.startswith(f"{name}: ") for name, reason in failure.value.report.failed.items())
    assert abandoned == [1, 2]
