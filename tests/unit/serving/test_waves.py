"""A call's waves of jobs, whose results may come from several threads."""

from types import SimpleNamespace

from tokenwire_server.api.errors import InternalError
from tokenwire_server.api.reply import Chunk
from tokenwire_server.serving.prepare.prefills import _Waves


def test_a_job_that_ends_while_another_reports_its_error_does_not_hide_it():
    waves, ends, submitted = _Waves(), [], []
    waves.start([["a", "b"], ["c"]], SimpleNamespace(submit=submitted.append), ends.append)
    stop = waves.stop

    def after_the_other_thread():
        waves.stop = stop
        waves(Chunk())
        return stop()

    waves.stop = after_the_other_thread
    waves(InternalError("a"))
    assert ([type(each) for each in ends], submitted) == ([InternalError], ["a", "b"])
