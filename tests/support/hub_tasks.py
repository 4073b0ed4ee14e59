"""The tasks of an Airflow run as threads, which is cheap enough to have many of them commit to one repo."""

import threading
from concurrent.futures import ThreadPoolExecutor

from shardmill.pipeline.publish import publish
from shardmill.pipeline.run import resume
from shardmill.pipeline.verify_run import verify
from shardmill.pipeline.work import work
from shardmill.repo.staging import Turn
from shardmill.sources.source import Worker


def run_as_tasks(project, partition, tasks):
    """Do what the streaming DAG does, with no retry of any task."""
    worker = Worker(project.folder)
    planned = project.planned(partition, owner=partition)
    ticket, ranges = planned.ticket, planned.plan.ranges(tasks)
    start = threading.Barrier(tasks)

    def task(number, chunks):
        run = resume(ticket, worker)
        run.turn = Turn(number, tasks)
        start.wait()
        work(run, chunks)

    with ThreadPoolExecutor(tasks) as pool:
        list(pool.map(task, range(tasks), ranges))
    verify(resume(ticket, worker))
    run = resume(ticket, worker)
    outcome = publish(run, verify(run))
    resume(ticket, worker).retire()
    return outcome
