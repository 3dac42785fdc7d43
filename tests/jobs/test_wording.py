from rowmill.jobs.wording import printable


def test_a_users_text_cannot_drive_the_terminal():
    assert printable("é\x1b[2J\n") == "é\\x1b[2J\\n"
