"""The tasks of an Airflow run as threads, which is cheap enough to have many of them commit to one repo."""

import threading
from concurrent.futures import ThreadPoolExecutor

from shardmill.pipeline.publish import publish
from shardmill.pipeline.run import begin_shared, resume
from shardmill.pipeline.streaming import build
from shardmill.pipeline.verify_run import verify_stored
from shardmill.sources.source import Worker


def run_as_tasks(project, partition, tasks):
    """Do what the streaming DAG does, with no retry of any task."""
    worker = Worker(project.folder)
    plan, ticket = begin_shared(project.job(partition, max_tasks=tasks), worker, owner=partition)
    start = threading.Barrier(tasks)

    def task(chunks):
        run = resume(ticket, worker)
        start.wait()
        build(run, chunks)

    with ThreadPoolExecutor(tasks) as pool:
        list(pool.map(task, plan.ranges()))
    verify_stored(resume(ticket, worker))
    run = resume(ticket, worker)
    outcome = publish(run, verify_stored(run))
    resume(ticket, worker).retire()
    return outcome
