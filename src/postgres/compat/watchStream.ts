// pg-cursor and pg-copy-streams can hang or throw on a plain client too. On a borrowed one that would cost a connection.
import { Readable, Writable } from "node:stream"
import type pg from "pg"

type Close = (callback?: () => void) => unknown

interface Query {
  readonly cursor?: Query
  submit: (connection: pg.Connection) => unknown
  close?: Close
  read?: (rows: number, callback?: (error: unknown, ...results: Array<unknown>) => void) => unknown
  handleError: (error: unknown, connection: pg.Connection) => void
}

/** Between its last row and the ReadyForQuery, a cursor ignores errors, and its `read` would wait for ever. */
const failReadsOnError = (cursor: Query): void => {
  const { read, handleError } = cursor
  const reading = new Set<(error: unknown) => void>()
  cursor.read = (rows, callback) => {
    if (!callback)
      return new Promise((resolve, reject) =>
        cursor.read!(rows, (error, all) => (error ? reject(error) : resolve(all)))
      )
    const answer: typeof callback = (...results) => (reading.delete(answer) ? callback(...results) : undefined)
    reading.add(answer)
    return read!.call(cursor, rows, answer)
  }
  cursor.handleError = (error, connection) => {
    handleError.call(cursor, error, connection)
    for (const fail of reading) fail(error)
  }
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
  if (query.read && !(query instanceof Readable)) failReadsOnError(query)
  // A cursor's close waits for the server's ReadyForQuery.
  query.close = (callback) => {
    if (!callback) return new Promise<void>((resolve) => query.close!(resolve))
    const closed = (): void => (closing.delete(closed) ? callback() : undefined)
    closing.add(closed)
    if (state === "queued") state = "closed-early"
    return state === "lost" ? process.nextTick(closed) : close.call(query, closed)
  }
}
