"""Two ranks that stay up from one case to the next, since starting them takes longer than a case."""

import os
import pickle
import traceback

import torch

from tests.support.processes import CONTEXT, ProcessFailed, free_port

SECONDS_FOR_A_CASE = 120
CALLS_IN_A_LIFE = 16


class RankPair:
    def __init__(self):
        self._ranks = []
        self._calls = 0

    def run(self, function, *args):
        """Each rank's result, or its `ProcessFailed`. After a failure the next call gets fresh ranks."""
        self._ranks = self._ranks or self._start()
        self._calls += 1
        outcomes = []
        try:
            for _, pipe in self._ranks:
                pipe.send((function, args))
            for process, pipe in self._ranks:
                if not pipe.poll(SECONDS_FOR_A_CASE):
                    raise TimeoutError(f"process {process.pid} hangs; the ranks before it gave {outcomes}")
                outcomes.append(pickle.loads(pipe.recv_bytes()))
        finally:
            has_failed = len(outcomes) < 2 or any(isinstance(each, ProcessFailed) for each in outcomes)
            if has_failed or self._calls % CALLS_IN_A_LIFE == 0:
                self.stop()
        return outcomes

    def stop(self):
        while self._ranks:
            process, _ = self._ranks.pop()
            process.kill()
            process.join()

    def _start(self):
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
        ranks = []
        for rank in "01":
            ours, theirs = CONTEXT.Pipe()
            environment = {**os.environ, **meeting, "RANK": rank, "LOCAL_RANK": rank}
            process = CONTEXT.Process(target=_serve, args=(theirs, environment))
            process.start()
            theirs.close()
            ranks.append((process, ours))
        return ranks


def _serve(pipe, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send_bytes(pickle.dumps(function(*args)))
        except BaseException:
            pipe.send_bytes(pickle.dumps(ProcessFailed(traceback.format_exc())))
            os._exit(1)
