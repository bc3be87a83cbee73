"""Runs the commands of `make gpu-check` concurrently, each in its own process group and with its own log."""

import os
import re
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]
NO_TESTS_EXIT_CODE = 5  # pytest
DRAIN_SECONDS = 0.02  # lets the kernels that suspended jobs have queued finish


@dataclass(frozen=True)
class Job:
    name: str
    command: list
    environment: dict = field(default_factory=dict)


class JobRunner:
    """Enforces one deadline, and gives a job exclusive use of the machine while it takes a timing.

    Each job inherits a socket, whose descriptor is in CPSEG_TIMING_FD. It sends one byte to request
    exclusive use, receives one when all other jobs are suspended, and sends another to resume them.
    `benchmarks.timing.reserve_machine` is the client.
    """

    def __init__(self, output_directory, environment, deadline):
        self.output_directory, self.environment, self.deadline = output_directory, environment, deadline
        self.processes = set()
        self.lock = threading.Lock()  # guards `processes`; held for the duration of a timing

    def get_path(self, job, suffix):
        return self.output_directory / (re.sub(r"\W+", "-", job.name) + suffix)

    def run_job(self, job):
        """Return the job's status: passed, empty, FAILED, TIMEOUT or NOT STARTED."""
        server, client = socket.socketpair()
        with server:
            with client, self.lock:
                if time.monotonic() >= self.deadline:
                    return "NOT STARTED"
                process = self._start_process(job, client.fileno())
                self.processes.add(process)
            threading.Thread(target=self._serve_requests, args=(server, process), daemon=True).start()
            try:
                exit_code = process.wait(self.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                return "TIMEOUT"
            finally:
                send_signal([process], signal.SIGKILL)  # includes its compilers and workers
                process.wait()
                server.shutdown(socket.SHUT_RDWR)
                with self.lock:
                    self.processes.remove(process)
        return {0: "passed", NO_TESTS_EXIT_CODE: "empty"}.get(exit_code, "FAILED")

    def cancel_jobs(self):
        self.deadline = 0
        send_signal(list(self.processes), signal.SIGKILL)

    def _start_process(self, job, timing_fd):
        variables = {
            "CPSEG_TIMING_FD": str(timing_fd),
            "CPSEG_TEST_REPORT": str(self.get_path(job, ".jsonl")),
        }
        self.get_path(job, ".jsonl").write_text("")
        with self.get_path(job, ".log").open("w") as log:
            return subprocess.Popen(
                [str(argument) for argument in job.command],
                cwd=ROOT,
                env=self.environment | job.environment | variables,
                stdout=log,
                stderr=log,
                pass_fds=[timing_fd],
                start_new_session=True,
            )

    def _serve_requests(self, connection, process):
        with suppress(OSError):  # the job has exited
            while connection.recv(1):
                with self.lock:
                    others = self.processes - {process}
                    send_signal(others, signal.SIGSTOP)
                    try:
                        time.sleep(DRAIN_SECONDS)
                        connection.sendall(b"1")
                        connection.recv(1)
                    finally:
                        send_signal(others, signal.SIGCONT)


def send_signal(processes, signal_number):
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal_number)
