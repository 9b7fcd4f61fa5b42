// pg-cursor and pg-copy-streams can hang or throw on a plain client too. On a borrowed one that would cost a connection.
import { Readable, Writable } from "node:stream"
import type pg from "pg"

type Close = (callback?: () => void) => unknown

interface Query {
  readonly cursor?: Query
  submit: (connection: pg.Connection) => unknown
  close?: Close
}

/** Once its connection has gone, a COPY stream throws at its next use. */
const destroy = (query: object, error: Error): void => {
  if (!(query instanceof Readable || query instanceof Writable)) return
  query._destroy = (cause, done) => done(cause)
  query.on("error", () => {}).destroy(error)
}

/**
 * Sees to it that a cursor or COPY ends, also if it is closed before its turn has come, or its connection is lost.
 * It then fails with the error that `cause` gives, if any.
 */
export const watchStream = (given: object, client: pg.Client, cause: () => Error | undefined): void => {
  const query = (given as Query).cursor ?? (given as Query)
  const { submit, close } = query
  let state: "queued" | "closed-early" | "running" | "lost" = "queued"
  const closing = new Set<() => void>()

  const lost = (): void => {
    state = "lost"
    for (const closed of closing) closed()
    destroy(given, cause() ?? new Error("the connection has ended"))
  }
  query.submit = (connection) => {
    client.once("end", lost).once("drain", () => client.off("end", lost))
    const refusal = submit.call(query, connection)
    // A cursor takes a close before it has started to be the end of it, and would now stay open.
    if (state === "closed-early") close!.call(query, () => {})
    state = "running"
    return refusal
  }
  if (typeof close !== "function") return
  // A cursor's close waits for the server's ReadyForQuery.
  query.close = (callback) => {
    if (!callback) return new Promise<void>((resolve) => query.close!(resolve))
    const closed = (): void => (closing.delete(closed) ? callback() : undefined)
    closing.add(closed)
    if (state === "queued") state = "closed-early"
    return state === "lost" ? process.nextTick(closed) : close.call(query, closed)
  }
}
