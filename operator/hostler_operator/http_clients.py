# SPDX-License-Identifier: Apache-2.0
"""What the operator's HTTP clients have in common."""

import functools
import ssl
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx


@functools.cache
def certificates() -> ssl.SSLContext:
    """Loading them would hold up the operator's loop for every client."""
    return httpx.create_ssl_context()


def no_cookies() -> CookieJar:
    """A client would keep all that a pod sets."""
    return CookieJar(DefaultCookiePolicy(allowed_domains=[]))
