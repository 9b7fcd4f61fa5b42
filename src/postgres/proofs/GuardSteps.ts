import type { RequestSettings } from "../../session/settings/requestSettings.js"
import { bind, EXECUTE } from "../protocol/messages.js"
import type { Step } from "../protocol/Request.js"
import { type Prepared, PreparedStatements } from "./PreparedStatements.js"
import { type Preparable, SCHEMA_CHANGED, type SchemaGuard, Verdict } from "./SchemaGuard.js"
import { allowsPrepared } from "./scope.js"

const RUN_UNNAMED = Buffer.concat([bind(""), EXECUTE])

/** How a guard found the schema. It has been `checked-again` after a VACUUM, say, and at the guard's first run. */
export type Outcome = "untouched" | "checked-again" | "changed"

/** Makes the steps that run guards and prepared reads on one connection. */
export class GuardSteps {
  readonly prepared = new PreparedStatements()

  /** The connection's own copy of a proved read, if this use of it may run that. */
  preparedRead(
    prepared: Preparable | undefined,
    parse: Buffer,
    settings: RequestSettings | undefined
  ): Prepared | undefined {
    // A tracer's comment, or other types of parameters, make it another statement.
    const isSame = prepared !== undefined && (prepared.parse === parse || prepared.parse.equals(parse))
    return isSame && allowsPrepared(settings) ? this.prepared.take(prepared) : undefined
  }

  /** Whether the guard can be kept prepared here. Otherwise it reads the tables' definitions on every run. */
  hasRoomFor(statement: Preparable): boolean {
    return this.prepared.take(statement) !== undefined
  }

  reporting(guard: SchemaGuard, onOutcome: (outcome: Outcome) => void): Step {
    return this.step(guard.reporting, true, ([verdict]) => {
      if (verdict === Verdict.changed) guard.holds = false
      onOutcome(verdict === null ? "untouched" : verdict === Verdict.changed ? "changed" : "checked-again")
    })
  }

  /** Behind a proxy it is not `named`, since the name might be looked for in another session. */
  failing(guard: SchemaGuard, named: boolean, onPassed: () => void): Step {
    return this.step(guard.failing, named, undefined, onPassed)
  }

  private step(statement: Preparable, named: boolean, onRow?: Step["onRow"], onPassed?: () => void): Step {
    const prepared = named ? this.prepared.take(statement) : undefined
    return {
      bytes: prepared?.run ?? Buffer.concat([statement.parse, RUN_UNNAMED]),
      count: 1,
      onRow,
      onDone: () => {
        if (prepared) prepared.isOnServer = true
        onPassed?.()
      },
      onError: ({ message }) => {
        // It may have been analysed again without getting to its check, so the next use parses it anew.
        if (prepared) prepared.isOnServer = false
        if (message.includes(SCHEMA_CHANGED)) statement.guard.holds = false
      }
    }
  }
}
