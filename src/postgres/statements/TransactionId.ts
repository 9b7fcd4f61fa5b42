import pg from "pg"
import type { Statement, TextRow } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { words } from "../../sqltext/tokens.js"
import type { Question } from "../connect/askEach.js"
import { type Step, step } from "../protocol/Request.js"
import type { Situation } from "./frame.js"

const seconds = (time: string): string => `pg_catalog.date_part('epoch', pg_catalog.${time}())`
const SERVER_START = seconds("pg_postmaster_start_time")
const asking = (id: string): string => `SELECT ${id}, ${seconds("now")}, ${SERVER_START}`

const ASSIGN_ID = asking("CASE WHEN NOT pg_catalog.pg_is_in_recovery() THEN pg_catalog.txid_current() END")
const ASSIGN = step(ASSIGN_ID)
const ASK_IF_ASSIGNED = step(asking("pg_catalog.txid_current_if_assigned()"))

/** It runs nothing, and fails on a server that lacks one of the functions. */
export const GIVES_TRANSACTION_IDS: Question = { text: `SELECT EXISTS (${ASSIGN_ID} WHERE false)`, columns: 1 }

const changesData = words("create alter drop truncate call do")

/** Learns the id of a borrower's transaction in the request of its first write, in case the reply to its COMMIT is lost. */
export class TransactionId {
  isSupported = false
  /** The id, when the transaction began, and when the server did. */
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
    if (this.known || !this.isSupported || situation.transaction !== "open") return undefined
    if (statement.internal || statement.forwarded || statement.readOnly || traits.transaction !== "same")
      return undefined
    this.isOwed ||= traits.mayWrite
    if (!this.isOwed || !situation.sharesRequest || !(traits.isQuery || changesData.has(traits.verb))) return undefined
    this.isOwed = false
    const isBefore = !traits.mayBatch
    const onRow = (row: TextRow): void => void (this.known = row[0] === null ? undefined : row)
    return { step: { bytes: (isBefore ? ASSIGN : ASK_IF_ASSIGNED).bytes, count: 1, onRow }, isBefore }
  }

  /**
   * After a crash or a fail-over the id may be another transaction's. Either gives the server a new start time, or resets its
   * statistics. With synchronous replication, a commit that the server has may not be on the standbys that were promised.
   */
  get statusSql(): string | undefined {
    if (!this.known) return undefined
    const [id, began, serverStart] = this.known.map((value) => pg.escapeLiteral(value!))
    return `SELECT CASE WHEN pg_catalog.abs(${SERVER_START} - ${serverStart}) < 0.001
        AND ${seconds("pg_stat_get_bgwriter_stat_reset_time")} < ${began}
      THEN NULLIF(pg_catalog.txid_status(${id}),
        CASE WHEN pg_catalog.current_setting('synchronous_standby_names') <> '' THEN 'committed' END) END`
  }
}
