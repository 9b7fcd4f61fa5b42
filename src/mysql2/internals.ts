// Everything that this library uses of mysql2 beyond its documented API. test/mysql2/internals.test.ts guards it.
import type { EventEmitter } from "node:events"
import type { Socket } from "node:net"
import type mysql from "mysql2"

/** What `query`, `execute` and their kin return. Each emits `end`, unless the connection dies first. */
export interface Command extends EventEmitter {
  /** Set when the command was given a callback. */
  readonly onResult?: unknown
}

export const socketOf = (client: mysql.Connection): Socket => (client as unknown as { stream: Socket }).stream
