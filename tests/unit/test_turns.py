import asyncio

from hostagent.turns import MOST_EXTENSIONS, Turns


async def test_a_burst_goes_a_few_at_a_time():
    turns, inside, counts = Turns(at_once=3, usual_s=600), set(), []

    async def start(number):
        async with turns.take():
            inside.add(number)
            await asyncio.sleep(0)
            counts.append(len(inside))
            inside.remove(number)
            raise ConnectionError

    await asyncio.gather(*map(start, range(20)), return_exceptions=True)
    assert (len(counts), max(counts)) == (20, 3)


async def test_a_start_that_hangs_gives_up_its_turn():
    turns = Turns(at_once=1, usual_s=0.01, has_spare_cpu=lambda: True)
    async with asyncio.timeout(60), turns.take(), turns.take():
        pass
    assert turns._places._value == 1


async def test_on_a_busy_host_a_slow_start_keeps_its_turn_but_not_for_ever():
    looks = []
    turns = Turns(at_once=1, usual_s=0.01, has_spare_cpu=lambda: bool(looks.append(None)))
    async with asyncio.timeout(60), turns.take(), turns.take():
        assert len(looks) == 1 + MOST_EXTENSIONS
