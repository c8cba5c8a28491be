import os
import sys

import pytest

from patchline.loaders.decode.cpu import worker
from patchline.loaders.decode.cpu.descriptors import SharedDescriptor
from patchline.loaders.decode.video import nvdec_worker
from patchline.loaders.decode.video import worker as video_worker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="there are worker processes only on Linux")
TASKS = {
    "images": lambda shared: worker.decode_shared(shared, [], False, worker.PillowSettings.current()),
    "video": lambda shared: video_worker.decode_shared("a.mp4", None, [0], None, shared, lambda: None),
    "nvdec": lambda shared: nvdec_worker.start_decoding("a.mp4", None, [0], shared, shared),
}


@pytest.mark.parametrize("task", TASKS)
def test_a_late_task_leaves_alone_the_file_that_has_got_its_descriptors_number(tmp_path, task):
    with open(tmp_path / "block", "wb") as block, open(tmp_path / "other", "wb") as other:
        shared = SharedDescriptor.of(block.fileno())
        os.dup2(other.fileno(), block.fileno())
        with pytest.raises(FileNotFoundError, match="has been closed"):
            TASKS[task](shared)
