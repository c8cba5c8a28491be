"""How many patches a clip will have. That depends on its frames' times, so the video is indexed."""

from patchline.configs.job import LoaderConfig, Media
from patchline.loaders.clip_frames import frames_of, random_window, sample_clip
from patchline.loaders.probe.video_info import VideoInfo
from patchline.loaders.recent import REMEMBERED_INDEXES, RecentResults
from patchline.loaders.sample import Sample
from patchline.loaders.sources.durations import Prober
from patchline.loaders.sources.mixture import MixedSample
from patchline.loaders.sources.videos import is_video
from patchline.processors.video.plan import VideoPlan


class ClipCounts:
    """Counts the clips of one epoch. Any thread may call it."""

    def __init__(self, plan: VideoPlan, config: LoaderConfig, media: Media, epoch: int) -> None:
        self._plan = plan
        self._config = config
        self._media = media
        self._epoch = epoch
        self._prober = Prober.shared()
        self._indexes: RecentResults[VideoInfo] = RecentResults(REMEMBERED_INDEXES)

    def __call__(self, sample: Sample) -> int | None:
        """The patches of the frames that the decode stage will take, or None for an image. Raises BadImageError."""
        if not is_video(sample, self._media):
            return None
        info = self._indexes.get(sample.image, lambda: self._prober.index(sample.image, self._config.max_file_bytes))
        window = frames_of(sample.image, info)
        if seconds := self._config.augment.window_seconds:
            key = sample.draw_key if isinstance(sample, MixedSample) else sample.id
            window = random_window(window, info, seconds, self._config.seed, self._epoch, key)
        count = len(sample_clip(window, info, self._plan.sampling).frames)
        frames = self._plan.frames
        return count * sum(frames.patch_count(view.geometry) for view in frames.views(info.height, info.width, count))
