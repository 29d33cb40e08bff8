"""The probe's reading of the watchdog's request."""

import errno

from ddpwatch.probe import mailbox


def test_a_read_that_fails_is_tried_again(tmp_path, monkeypatch):
    def out_of_descriptors(*_, **__):
        raise OSError(errno.EMFILE, "too many open files")

    (tmp_path / mailbox.REQUEST).write_text('{"look": 2}')
    box = mailbox.Mailbox(str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(mailbox, "real_open", out_of_descriptors)
        assert box.request() == {}
    assert box.request() == {"look": 2}
