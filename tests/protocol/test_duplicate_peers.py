from pulse_swarm.protocol.duplicate_peers import DuplicatePeers


def refused(lives):
    twins = DuplicatePeers()
    return "".join(life for life in lives if twins.is_second(b"peer", ord(life)))


def test_a_restart_is_accepted_even_after_a_late_check_in_of_the_last_life():
    assert refused("aaaa" + "bbabb" + "c" + "dcddd") == ""


def test_the_later_of_two_lives_at_once_is_refused_until_the_earlier_ends():
    assert refused("aa" + "babab" + "ab" + "aaa") == "b"
    assert refused("aa" + "bababab" + "cacacac" + "dddd") == "bc"
