"""Patches to third-party libraries, one module for each library.

A patch that touches a library's private names lists the versions that it was tested with and is
skipped on any other. One that uses only public names applies to every version, so that upgrading a
package in a session does not remove it.

Every Python process in a session imports this package, so this file imports nothing.
"""
