import pg from "pg"
import type { Statement, TextRow } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { words } from "../../sqltext/tokens.js"
import type { Question } from "../connect/askEach.js"
import { type Step, step } from "../protocol/Request.js"
import type { Situation } from "./frame.js"

const seconds = (time: string): string => `pg_catalog.date_part('epoch', pg_catalog.${time}())`
const SERVER_START = seconds("pg_postmaster_start_time")
const IS_STANDBY = "pg_catalog.pg_is_in_recovery()"
const NEW_ID = "pg_catalog.txid_current()"
const ID_IF_ASSIGNED = "pg_catalog.txid_current_if_assigned()"
/** A time before the transaction's end, and when its server started. */
const TIMES = `${seconds("now")}, ${SERVER_START}`

/** A direct connection stays with one run of one server, so the times of its login will do. That is much cheaper. */
const BRIEF = { assign: step(`SELECT ${NEW_ID}`), ask: step(`SELECT ${ID_IF_ASSIGNED}`) }
const WITH_TIMES = {
  assign: step(`SELECT CASE WHEN NOT ${IS_STANDBY} THEN ${NEW_ID} END, ${TIMES}`),
  ask: step(`SELECT ${ID_IF_ASSIGNED}, ${TIMES}`)
}

/** It assigns no id, and fails on a server that lacks one of the functions. */
export const GIVES_TRANSACTION_IDS: Question = {
  text: `SELECT ${IS_STANDBY} OR EXISTS (SELECT ${NEW_ID} WHERE false), ${TIMES}`,
  columns: 3
}

const changesData = words("create alter drop truncate call do")

/** Learns the id of a borrower's transaction in the request of its first write, in case the reply to its COMMIT is lost. */
export class TransactionId {
  /** The answer to `GIVES_TRANSACTION_IDS`, if the server has given one. */
  atLogin: TextRow | undefined = undefined
  /** The id, and the `TIMES`. */
  private known: TextRow | undefined = undefined
  /** A statement that nothing could be sent with may have written. */
  private isOwed = false

  forget(): void {
    this.known = undefined
    this.isOwed = false
  }

  /**
   * The step to send with this statement. For a plain write it goes first, so that `pg_stat_activity` goes on showing the
   * borrower's statement. After a read that may write it assigns no id, since that would cost the server a commit record.
   */
  question(statement: Statement, traits: Traits, situation: Situation): { step: Step; isBefore: boolean } | undefined {
    if (situation.isFresh || traits.transaction !== "same") this.forget()
    if (this.known || !this.atLogin || situation.transaction !== "open") return undefined
    if (statement.internal || statement.forwarded || statement.readOnly || traits.transaction !== "same")
      return undefined
    this.isOwed ||= traits.mayWrite
    if (!this.isOwed || !situation.sharesRequest || !(traits.isQuery || changesData.has(traits.verb))) return undefined
    this.isOwed = false
    const isBefore = !traits.mayBatch
    const [wasStandby, ...times] = this.atLogin
    const { assign, ask } = situation.link === "direct" && wasStandby === "f" ? BRIEF : WITH_TIMES
    const onRow = (row: TextRow): void => void (this.known = row[0] === null ? undefined : [...row, ...times])
    return { step: { bytes: (isBefore ? assign : ask).bytes, count: 1, onRow }, isBefore }
  }

  /**
   * After a crash or a fail-over the id may be another transaction's. Either gives the server a new start time, or resets its
   * statistics. With synchronous replication, a commit that the server has may not be on the standbys that were promised.
   */
  get statusSql(): string | undefined {
    if (!this.known) return undefined
    const [id, earlier, serverStart] = this.known.map((value) => pg.escapeLiteral(value!))
    return `SELECT CASE WHEN pg_catalog.abs(${SERVER_START} - ${serverStart}) < 0.001
        AND ${seconds("pg_stat_get_bgwriter_stat_reset_time")} < ${earlier}
      THEN NULLIF(pg_catalog.txid_status(${id}),
        CASE WHEN pg_catalog.current_setting('synchronous_standby_names') <> '' THEN 'committed' END) END`
  }
}
