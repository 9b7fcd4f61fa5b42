// A request is all that is sent up to one ReadyForQuery: a caller's statement, with the pool's own steps round it.
import type pg from "pg"
import type { TextRow } from "../../session/Wire.js"
import { bind, EXECUTE, type Parameter, parse } from "./messages.js"

/** One or more of the pool's own statements, ready to be sent. Replies that it has no listener for are skipped unread. */
export interface Step {
  readonly bytes: Buffer
  /** How many statements it runs. */
  readonly count: number
  /** It is part of a cleaning, so its errors and notices are not the borrower's. */
  readonly cleans?: boolean
  /** It needs a request to itself. */
  readonly alone?: boolean
  readonly onRow?: ((row: TextRow) => void) | undefined
  /** Gets each RowDescription, DataRow and CommandComplete. */
  readonly onReply?: (message: Buffer) => void
  /** It may reword the error before anybody else sees that. */
  readonly onError?: (error: pg.DatabaseError) => void
  readonly onDone?: () => void
}

export const step = (text: string, values?: ReadonlyArray<Parameter>): Step => ({
  bytes: Buffer.concat([parse("", text), bind("", values, EXECUTE)]),
  count: 1
})

/**
 * - `extended`: messages that a Sync will end. The pool's steps can come before and after them.
 * - `simple`: one Query, which the server ends unasked. Nothing may share its request, since servers and proxies differ
 *   on what the two protocols mean when they are mixed before a Sync.
 * - `interactive`: a cursor or COPY, whose client goes on writing, and ends the request itself.
 */
export type Protocol = "extended" | "simple" | "interactive"

/** Where the replies to a caller's statement go. */
export interface Receiver {
  /** One or more whole messages. The last of them has this type. */
  onReplies(messages: Buffer, lastType: number): void
  onError(error: pg.DatabaseError, message: Buffer): void
}

/** The caller's part of a request. */
export interface Payload {
  readonly protocol: Protocol
  /** In the extended protocol, without the Sync. */
  readonly messages: ReadonlyArray<Buffer>
  /** In the extended protocol, how many statements they run. */
  readonly count: number
  /** How many characters the pool has put in front of the caller's text. */
  readonly offset?: number
  readonly receiver: Receiver
}

export interface Failure {
  readonly error: pg.DatabaseError
  /** The step that failed. If there is none the payload did, and its receiver has had the error. */
  readonly step: Step | undefined
  /** The server got as far as the payload. */
  readonly reached: boolean
}

export interface Request {
  readonly before: ReadonlyArray<Step>
  readonly payload?: Payload
  readonly after?: ReadonlyArray<Step> | undefined
  /** The transaction status will be the same after it as before. */
  readonly keepsStatus?: boolean
  readonly done: (failure: Failure | undefined) => void
}
