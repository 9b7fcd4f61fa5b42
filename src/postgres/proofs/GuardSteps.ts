import type { RequestSettings } from "../../session/settings/requestSettings.js"
import { bind, EXECUTE } from "../protocol/messages.js"
import type { Step } from "../protocol/Request.js"
import { CHANGED, SCHEMA_CHANGED } from "./guardSql.js"
import { type Prepared, PreparedStatements } from "./PreparedStatements.js"
import type { Preparable, SchemaGuard } from "./SchemaGuard.js"
import { allowsPrepared } from "./scope.js"

const RUN_UNNAMED = bind("", [], EXECUTE)

/** After this long, a function or cast could have come and gone unseen. Next to that time a cleaning costs nothing. */
const LONGEST_UNWATCHED = 20

/** The guard has found no change. Unless `isSure`, there may have been one that was undone, so the session needs cleaning. */
export type OnPassed = (isSure: boolean) => void

/** Makes the steps that run guards and prepared reads on one connection. */
export class GuardSteps {
  readonly prepared = new PreparedStatements()

  constructor(private readonly now: () => number) {}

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

  /** `since` is when the first statement that it guards was sent. */
  reporting(guard: SchemaGuard, since: number, onPassed: OnPassed): Step {
    return this.step(guard.reporting, true, this.judging(guard, since, onPassed))
  }

  /** Behind a proxy it is not `named`, since the name might be looked for in another session. */
  failing(guard: SchemaGuard, named: boolean, onPassed: OnPassed): Step {
    return this.step(guard.failing, named, this.judging(guard, guard.watchesCode ? this.now() : 0, onPassed))
  }

  ofNames(guard: SchemaGuard, onSame: () => void): Step {
    return this.step(guard.ofNames, true, ([isSame]) => {
      if (isSame === "f") guard.holds = false
      if (isSame === "t") onSame()
    })
  }

  private judging(guard: SchemaGuard, since: number, onPassed: OnPassed): Step["onRow"] {
    return ([pages]) => {
      if (pages === null) return onPassed(!guard.watchesCode || this.now() - since < LONGEST_UNWATCHED)
      // After a table has shrunk, the statements are proved again for the sake of their plans.
      if (Number(pages) < guard.smallestTable) guard.holds = false
      if (Number(pages) !== CHANGED) onPassed(false)
    }
  }

  private step(statement: Preparable, named: boolean, onRow: Step["onRow"]): Step {
    const prepared = named ? this.prepared.take(statement) : undefined
    return {
      bytes: prepared?.run ?? Buffer.concat([statement.parse, RUN_UNNAMED]),
      count: 1,
      onRow,
      onDone: () => {
        if (prepared) prepared.isOnServer = true
      },
      onError: ({ message }) => {
        // It may have been analysed again without getting to its check, so the next use parses it anew.
        if (prepared) prepared.isOnServer = false
        if (message.includes(SCHEMA_CHANGED)) statement.guard.holds = false
      }
    }
  }
}
