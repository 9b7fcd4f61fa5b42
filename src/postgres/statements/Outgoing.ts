import type { Statement } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import type { Protocol, Receiver } from "../protocol/Request.js"

/** A statement that has been turned into messages, and waits to be sent. */
export interface Outgoing extends Receiver {
  readonly statement: Statement
  readonly traits: Traits
  readonly protocol: Protocol
  /** How many Execute messages it has. */
  readonly count: number
  /** Asked for each attempt. `dropsNames` is true when a cleaning ahead of them will drop every prepared statement. */
  messages(dropsNames: boolean): ReadonlyArray<Buffer>
  onSent?(): void
  /** Called after a ReadyForQuery, once nothing more is to be sent for it. The receiver has not had an error `isFromPool`. */
  done(error: Error | undefined, isFromPool: boolean): void
}
