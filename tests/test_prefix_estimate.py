from lorahost.engine.frontend.prefix_estimate import PrefixEstimate


def test_a_prefix_counts_as_cached_in_its_own_scope_until_others_have_filled_the_cache():
    estimate = PrefixEstimate(block_size=128, cache_tokens=1024)

    def send(prompt, scope="acme"):
        return estimate.send(estimate.hashes(prompt, scope))

    system = list(range(300))
    assert [send([*system, 1]), send([*system, 2]), send(system, "globex")] == [0, 256, 0]
    assert send(system[:256]) == 128 and send([7, *system]) == 0
    send(list(range(1000, 2100)))
    assert send(system) == 0
