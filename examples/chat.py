# SPDX-License-Identifier: Apache-2.0
"""Streams one answer with the `openai` client: python examples/chat.py http://HOST:8000/v1 "A question"."""

import os
import sys

from openai import OpenAI

_, base_url, question = sys.argv
client = OpenAI(base_url=base_url, api_key=os.environ.get("HOSTLER_API_KEY", "none"))
stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": question}],
    max_tokens=100,
    temperature=0,
    stream=True,
)
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
