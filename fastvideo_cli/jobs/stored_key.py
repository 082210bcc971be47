"""Videos and journals whose keys cover large files only by samples, as those of the first two releases do."""

from dataclasses import replace

from fastvideo_cli.jobs.job import Job
from fastvideo_cli.messages import InputError
from fastvideo_cli.outputs.record import read_record
from fastvideo_cli.outputs.target import find_target, has_journal
from fastvideo_cli.weights.fingerprints import sampled_part


def by_samples(job: Job) -> Job:
    """Return the job as it is known without the hashes of whole contents."""
    sampled = {name: sampled_part(fingerprint) for name, fingerprint in job.fingerprints.items()}
    return replace(job, fingerprints=sampled, stored_key=None)


def with_stored_key(job: Job) -> Job:
    """Give the job such a key, if its output has a video or a journal with that key."""
    sampled = by_samples(job)
    if sampled.fingerprints == job.fingerprints:
        return job
    try:
        video = find_target(job.settings, sampled.key).video
    except InputError:  # it is reported when the job's own key is tried
        return job
    record = read_record(video)
    if record.get("key") == sampled.key:
        # A video that was finished from such a journal has the key too, but its record knows the whole contents.
        is_same_video = record.get("fingerprints") in (sampled.fingerprints, job.fingerprints)
    else:
        is_same_video = has_journal(video, sampled.key)
    return replace(job, stored_key=sampled.key) if is_same_video else job
