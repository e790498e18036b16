"""As much of an SMTP server as a scenario needs, on loopback."""

import asyncio
from contextlib import closing, suppress
from email import message_from_bytes
from email.message import Message


class Mailbox:
    def __init__(self) -> None:
        self.mails: list[Message] = []
        self.ready = False
        """Until then it puts every mail off."""

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            writer.write(b"220 soak\r\n")
            while (verb := (await reader.readuntil(b"\r\n"))[:4].upper()) != b"QUIT":
                if verb == b"DATA":
                    writer.write(b"354 go on\r\n")
                    self.mails.append(message_from_bytes(await reader.readuntil(b"\r\n.\r\n")))
                writer.write(b"451 later\r\n" if verb == b"RCPT" and not self.ready else b"250 ok\r\n")
