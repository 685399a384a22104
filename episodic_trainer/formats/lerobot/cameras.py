"""Decodes one camera's frames for one episode."""

import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core import pictures
from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.io.images import decode_image
from episodic_trainer.formats.lerobot.folder import Folder
from episodic_trainer.support.imports import import_extra

_WITHOUT_IT = 'To read the dataset without this camera, list the other keys in --inputs (inputs=[...]).'
_REORDERED_FRAMES = 16
"""So many frames may be shown before a key frame but stored after it, where a seek would miss them."""


def stack_frames(frames: Iterable[np.ndarray], length: int, side: int | None) -> np.ndarray:
    """Returns `[length + 1, H, W, C]`: the frames, each shrunk as it arrives, and a last one of zeros."""
    for index, frame in enumerate(frames):
        frame = frame.reshape(*frame.shape[:2], -1)
        small = pictures.shrink(frame[None], side)[0] if side else frame
        if not index:
            if (length + 1) * small.nbytes > limits.MAX_DECOMPRESSED_BYTES:
                raise DataError(
                    f'{length:,} frames of shape {small.shape} are beyond the limit of '
                    f'{limits.MAX_DECOMPRESSED_BYTES:,} bytes. Shrink them with the option picture_side.'
                )
            first, stacked = frame, np.zeros((length + 1, *small.shape), small.dtype)
        elif (frame.shape, frame.dtype) != (first.shape, first.dtype):
            raise DataError(
                f'frame {index} is {frame.dtype}{list(frame.shape)}, but frame 0 is '
                f'{first.dtype}{list(first.shape)}.'
            )
        stacked[index] = small
    return stacked


def image_frames(
    folder: Folder, name: str, number: int, cells: dict[str, Any], steps: np.ndarray
) -> Iterator[np.ndarray]:
    """Yields images from `cells`, the 'bytes' and 'path' of a Parquet column, or else from the files."""
    for index, step in enumerate(steps.tolist()):
        content, path = (cells[key][index] if key in cells else None for key in ('bytes', 'path'))
        if content is None:
            file = folder.file('image_path', image_key=name, episode_index=number, frame_index=step)
            # A full path is one on the machine that recorded.
            if path and '/' in path and not pathlib.PureWindowsPath(path).anchor:
                file = folder.inside(path)
            limits.check_record_size(_present(file).stat().st_size, str(file))
            content = file.read_bytes()
        yield decode_image(content, f'frame {index}')


def video_frames(
    folder: Folder, name: str, number: int, listed: dict[str, Any], times: np.ndarray
) -> Iterator[np.ndarray]:
    """Yields the frame for each of an episode's timestamps. Its stretch of the video may have no others."""
    av = import_extra('av', 'formats', 'Decoding video')
    file, start, stop = _locate(folder, name, number, listed)
    shown, margin, count = file.relative_to(folder.root), 0.5 / folder.info['fps'], 0
    converter = av.video.reformatter.VideoReformatter()
    try:
        # Naming the container keeps out playlists, which would open other files and addresses.
        with _present(file).open('rb') as stream, av.open(stream, format='mp4') as container:
            if not container.streams.video:
                raise DataError(f'{shown} holds no video. {_WITHOUT_IT}')
            video = container.streams.video[0]
            video.thread_type = 'AUTO'
            limits.check_array((video.height, video.width), 3, str(shown))
            if (before := start - _REORDERED_FRAMES / folder.info['fps']) > 0:
                container.seek(int(before / video.time_base), stream=video)
            for frame in container.decode(video):
                if frame.time >= stop - margin:
                    break
                if frame.time < start - margin:
                    continue
                if count < len(times):
                    if frame.is_corrupt:
                        raise DataError(f'frame {count} is damaged in {shown}. {_WITHOUT_IT}')
                    if not abs(frame.time - start - times[count]) < margin:
                        raise DataError(
                            f'frame {count} is at {frame.time - start:.4f} s of the episode in {shown}, but '
                            f"its row's timestamp is {times[count]:.4f}. {_WITHOUT_IT}"
                        )
                    yield converter.reformat(frame, format='rgb24').to_ndarray()
                count += 1
    except av.FFmpegError as error:
        raise DataError(
            f'{shown} cannot be decoded ({error.strerror}). It is damaged, or was not downloaded whole. '
            f'{_WITHOUT_IT}'
        ) from error
    if count != len(times):
        raise DataError(f'{shown} has {count:,} frames for its {len(times):,} rows. {_WITHOUT_IT}')


def _locate(
    folder: Folder, name: str, number: int, listed: dict[str, Any]
) -> tuple[pathlib.Path, float, float]:
    """Returns the video with an episode, and the seconds at which that starts and stops."""
    if not folder.is_v3:
        chunk = number // int(folder.info.get('chunks_size', 1000))
        return folder.file('video_path', video_key=name, episode_chunk=chunk, episode_index=number), 0, np.inf
    keys = ('chunk_index', 'file_index', 'from_timestamp', 'to_timestamp')
    place: list[Any] = [listed.get(f'videos/{name}/{key}') for key in keys]
    if None in place:
        raise DataError(f'meta/episodes does not say where its video is. {_WITHOUT_IT}')
    chunk, index, start, stop = place
    return (
        folder.file('video_path', video_key=name, chunk_index=int(chunk), file_index=int(index)),
        start,
        stop,
    )


def _present(file: pathlib.Path) -> pathlib.Path:
    if not file.is_file():
        raise DataError(f'{"/".join(file.parts[-4:])} is missing. {_WITHOUT_IT}')
    return file
