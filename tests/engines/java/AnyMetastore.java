import java.lang.reflect.Method;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.sql.DriverManager;
import java.sql.Statement;
import java.util.Arrays;

/**
 * The metastore of Hive 2.1 to 4, in Java 8. It first makes the tables that a metastore does not
 * make for itself: from the script in the property "schema", none if that is empty, or else as
 * Hive's own tests do.
 */
public class AnyMetastore {
  public static void main(String[] arguments) throws Throwable {
    String script = System.getProperty("schema");
    if (script == null) {
      makeLockTables();
    } else if (!script.isEmpty()) {
      String database = "jdbc:derby:memory:metastore;create=true";
      Statement statement = DriverManager.getConnection(database).createStatement();
      String text = new String(Files.readAllBytes(Paths.get(script))).replaceAll("--.*", "");
      for (String sql : text.trim().split(";\\s*")) {
        statement.execute(sql);
      }
    }
    org.apache.hadoop.hive.metastore.HiveMetaStore.main(arguments);
  }

  /** The method takes no configuration in Hive 2.1, and another class of it in 2.3 and in 3. */
  static void makeLockTables() throws Exception {
    Class<?> tool = Class.forName("org.apache.hadoop.hive.metastore.txn.TxnDbUtil");
    Object configuration = Class.forName("org.apache.hadoop.hive.conf.HiveConf").newInstance();
    for (Method method : tool.getMethods()) {
      if (method.getName().equals("prepDb")) {
        Object[] given = {configuration};
        method.invoke(null, Arrays.copyOf(given, method.getParameterCount()));
      }
    }
  }
}
