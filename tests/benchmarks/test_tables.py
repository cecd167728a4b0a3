from benchmarks.tables import commands_block


def test_commands_are_shown_once_and_without_their_bookkeeping():
    commands = [
        "run --logs a --shape 8b --timeout=45 --keep -- --shutdown-timeout 9",
        "run --shape 8b --start-seconds 5 --keep --logs b -- --shutdown-timeout 9",
        "run --output other.json",
    ]
    assert commands_block(commands).splitlines()[1:-1] == [
        "run --shape 8b --keep -- --shutdown-timeout 9",
        "run --output other.json",
    ]
