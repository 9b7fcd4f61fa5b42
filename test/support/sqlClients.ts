import { MysqlClient } from "@effect/sql-mysql2"
import { PgClient } from "@effect/sql-pg"
import { SqlClient } from "#support/sql"
import { Context, Effect, Layer, Redacted } from "#support/effect"
import { MysqlSql } from "effect-connection-pool/sql-mysql2"
import { PgSql } from "effect-connection-pool/sql-pg"
import { mariadb, postgres } from "./databases.js"
import { series } from "./mariadb.js"

export const pgSql = {
  ...postgres,
  ours: PgSql,
  stock: PgClient,
  serial: "serial",
  series: (count) => `SELECT generate_series(1, ${count}) AS row_number`
}
export const mysqlSql = {
  ...mariadb,
  ours: MysqlSql,
  stock: MysqlClient,
  serial: "int AUTO_INCREMENT",
  series: (count) => series(count).replace("AS seq", "AS `row_number`")
}

/** Builds a client for the length of the test. `provide` gives an effect all of the layer's services. */
export const connect = (module, url, options) =>
  Effect.map(Layer.build(module.layer({ url: Redacted.make(url), ...options })), (context) => ({
    context,
    sql: Context.get(context, SqlClient.SqlClient),
    provide: Effect.provide(context)
  }))
