import asyncio
import inspect

import anyio
import cellblock
import pytest

INFINITE_LOOP = "print('started', flush=True)\nwhile True: pass"
parametrize_backend = pytest.mark.parametrize("backend", ["asyncio", "trio"])


def test_blocking_and_async_classes_have_the_same_methods():
    pairs = [(cellblock.Session, cellblock.AsyncSession), (cellblock.Client, cellblock.AsyncClient)]
    for blocking_class, async_class in pairs:
        methods = inspect.getmembers(async_class, inspect.isfunction)
        for name, method in (entry for entry in methods if not entry[0].startswith("_")):
            assert inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
            assert getattr(blocking_class, name).__wrapped__ is method


@parametrize_backend
def test_upload_execute_fork_and_download(connection_options, client, tmp_path, backend):
    async def main():
        printed = []

        async def on_stdout(text):
            await anyio.sleep(0)
            printed.append(text)

        (tmp_path / "in.csv").write_text("n\n1\n2\n")
        async with cellblock.AsyncSession(**connection_options) as session:
            await session.upload(tmp_path / "in.csv")
            code = "import pandas as pd; frame = pd.read_csv('in.csv'); print(frame.n.sum())"
            assert (await session.execute(code, on_stdout=on_stdout)).ok
            assert "".join(printed) == "3\n"
            [fork] = await session.fork()
            async with fork:
                events = [event async for event in fork.stream("frame.to_csv('out.csv')")]
                assert events[-1].result.files[0].path == "out.csv"
                assert (await fork.download("out.csv", tmp_path)).read_text() == ",n\n0,1\n1,2\n"
        return session.id, fork.id

    for id in anyio.run(main, backend=backend):
        with pytest.raises(cellblock.NotFoundError):
            client.connect(id)


def test_tasks_that_share_an_unopened_session_create_only_one(connection_options):
    async def main():
        session = cellblock.AsyncSession(**connection_options)
        results = await asyncio.gather(*(session.execute(str(n)) for n in range(5)))
        assert sorted(result.execution_count for result in results) == [1, 2, 3, 4, 5]
        connected = await cellblock.AsyncSession.connect(session.id, **connection_options)
        await connected.close()
        async with cellblock.AsyncClient(**connection_options) as client:
            assert len(await (await client.connect(session.id)).list_executions()) == 5
        await session.close()

    asyncio.run(main())


@parametrize_backend
def test_a_cancelled_scope_interrupts_its_cell_and_deletes_its_session(
    connection_options, client, backend
):
    async def main():
        with anyio.CancelScope() as outer:
            async with cellblock.AsyncSession(**connection_options) as session:
                with anyio.CancelScope() as inner:
                    await session.execute(INFINITE_LOOP, on_stdout=lambda _: inner.cancel())
                assert [cell.status for cell in await session.list_executions()] == ["interrupted"]
                await session.execute(INFINITE_LOOP, on_stdout=lambda _: outer.cancel())
        return session.id

    id = anyio.run(main, backend=backend)
    with pytest.raises(cellblock.NotFoundError):
        client.connect(id)


def test_a_cancelled_task_interrupts_its_cell(connection_options, session):
    async def main():
        async with cellblock.AsyncSession.connect(session.id, **connection_options) as connected:
            started = asyncio.Event()
            task = asyncio.create_task(
                connected.execute(INFINITE_LOOP, on_stdout=lambda _: started.set())
            )
            await started.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        # A notebook's cells call the blocking class inside a running loop, as this does.
        assert [event.name for event in session.stream("")] == ["started", "result"]

    asyncio.run(main())
    assert session.list_executions()[0].status == "interrupted"
