"""The coordinator with its journal's compare-and-set taken out, to show that the suite notices."""

from fedcore_services.coordinator.main import main

from fedcore.bus.jetstream import JetStream

put = JetStream.put


async def put_regardless(link, subject, content, after=None, headers=None):
    return await put(link, subject, content, None if subject.startswith("fc.journal.") else after, headers)


if __name__ == "__main__":
    JetStream.put = put_regardless
    main()
