import type { Statement } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import type { Protocol, Receiver, Step } from "../protocol/Request.js"

/** A statement that has been turned into messages, and waits to be sent. */
export interface Outgoing extends Receiver {
  readonly statement: Statement
  readonly traits: Traits
  readonly protocol: Protocol
  /** How many Execute messages it has. */
  readonly count: number
  /** Its Parse, if it is one query or data change. */
  readonly parse?: Buffer | undefined
  /** Its Bind, if that is for the unnamed statement and portal. */
  readonly bind?: Buffer | undefined
  /** A sandbox's steps, which must succeed too before the caller has its answer. */
  after?: ReadonlyArray<Step> | undefined
  /** Asked for each attempt. `dropsNames` is true when a cleaning ahead of them will drop every prepared statement. */
  messages(dropsNames: boolean, proof: object | undefined): ReadonlyArray<Buffer>
  onSent?(): void
  /**
   * Called after a ReadyForQuery, once nothing more is to be sent for it. `isFromPool` means that the error came from one of
   * the pool's steps or checks, so the receiver has not seen it yet.
   */
  done(error: Error | undefined, isFromPool: boolean): void
}
