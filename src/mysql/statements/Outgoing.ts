import type { Statement } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import type { Command } from "../compat/internals.js"

/** A statement that mysql2 has turned into commands, and that waits to be sent. */
export interface Outgoing {
  readonly statement: Statement
  readonly traits: Traits
  /** One command, or two for a statement that may need preparing. */
  readonly commands: ReadonlyArray<Command>
  /** Called once the server has answered the statement, and any cleaning that was sent with it. */
  readonly done: () => void
}
