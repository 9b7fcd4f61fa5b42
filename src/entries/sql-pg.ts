export * as PgSql from "../PgSql.js"
